"""Every rule on when a block starts and ends.

`assembler` turns what a decoder found in the frames into events. `fold` adds events up to a message
again, and ends a stream that never got an ending. `repair` does that for a stream with gaps.
`content` says which fields of an event hold content.
"""
