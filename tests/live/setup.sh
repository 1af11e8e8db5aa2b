#!/bin/bash
# Installs llama.cpp's server, Ollama and SmolLM2-135M-Instruct in DIR: about 90 s and 1.8 GB.
# usage: setup.sh DIR    (needs micromamba and curl)
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"
# The marker holds a checksum of what the installation was made from, so a change rebuilds it.
made_from=$(cat "$here/setup.sh" "$here/Modelfile.tools" | cksum)
[ "$(cat ready 2>/dev/null)" = "$made_from" ] && exit 0
command -v micromamba >/dev/null || { echo "The live tests need micromamba on the PATH." >&2; exit 1; }

# Apart, because Ollama's model runner aborts if it finds llama.cpp's copy of ggml beside its own.
rm -rf ready llama ollama
micromamba create -q -y -p "$PWD/llama" -c conda-forge 'llama.cpp=9222=cpu*'
micromamba create -q -y -p "$PWD/ollama" -c conda-forge 'ollama=0.24.0=cpu*'
mkdir -p smol home
model=https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main
for file in config.json model.safetensors tokenizer.json tokenizer_config.json special_tokens_map.json; do
  curl -fsSL --retry 3 -o "smol/$file" "$model/$file"
done

# Ollama converts safetensors to GGUF, which spares installing PyTorch.
export HOME=$PWD/home OLLAMA_HOST=127.0.0.1:18434 OLLAMA_NO_CLOUD=1
ollama/bin/ollama serve >ollama.log 2>&1 &
server=$!
trap 'kill $server' EXIT
for _ in $(seq 100); do curl -sf "$OLLAMA_HOST" >/dev/null && break; sleep .2; done
echo 'FROM ./smol' >Modelfile
ollama/bin/ollama create raw >create.log 2>&1
weights=$(ollama/bin/ollama show raw --modelfile | sed -n 's/^FROM //p')
llama/bin/llama-quantize "$weights" smol.gguf Q8_0 1 >quantize.log 2>&1
install -m 644 "$here/Modelfile.tools" .
ollama/bin/ollama create smol -f Modelfile.tools >>create.log 2>&1
ollama/bin/ollama rm raw >>create.log 2>&1
echo "$made_from" >ready
