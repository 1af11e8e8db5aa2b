"""Names the requests to a model that are not chats."""

import re

# These paths are a model's on any server.
_CERTAIN = {
    "count_tokens": r"/messages/count_tokens|:countTokens|/count-tokens(:rawPredict)?"
    r"|/responses/input_tokens",
    "embeddings": r"/embeddings|:embedContent|:(asyncB|b)atchEmbedContents?",
    "images": r"/images/(generations|edits|variations)",
    "speech": r"/audio/speech",
    "transcription": r"/audio/(transcriptions|translations)",
    "batch": r"/messages/batches|:batchGenerateContent|/batchPredictionJobs|/model-invocation-job",
    "compaction": r"/responses/compact",
    "predict": r"/models/[^/]+:(predict|predictLongRunning|rawPredict|streamRawPredict)",
    "invoke": r"/model/.+/invoke(-with-\w+-stream)?|/async-invoke",
    "realtime": r"/(v1|openai)/realtime(/calls)?|\.BidiGenerate\w+",
    "training": r"/fine_tuning/jobs",
}
# Other APIs have these too, so the host or the body must show that it is a model's.
_LIKELY = {
    "count_tokens": r"/tokenize",
    "embeddings": r"/embed",
    "video": r"/videos(/[^/]+/remix)?",
    "moderation": r"/moderations",
    "rerank": r"/rerank(ing)?",
    "ocr": r"/ocr",
    "batch": r"/batches|/batch/jobs",
    "assistant": r"/threads(/[^/]+)?/runs(/[^/]+/submit_tool_outputs)?",
    "cache": r"/cachedContents",
    "completion": r"/completions?|/complete|/infill|/chat",
}
_ROWS = [
    (re.compile(f"(?:{pattern})$"), name, table is _CERTAIN)
    for table in (_CERTAIN, _LIKELY)
    for name, pattern in table.items()
]
_ANY = re.compile("|".join([*(row[0].pattern for row in _ROWS), r"/v1(alpha|beta\d?)?/"]))


def may_be_operation(path: str) -> bool:
    return bool(_ANY.search(path))


def operation_of(path: str, *, is_known_host: bool, names_model: bool) -> str | None:
    """On a provider's host, any other request that names a model is `other`."""
    for pattern, name, is_certain in _ROWS:
        if pattern.search(path) and (is_certain or is_known_host or names_model):
            return name
    return "other" if is_known_host and names_model else None
