"""Streams an answer whose KV cache crossed UCX, then pauses, updates the weights and continues."""

from huggingface_hub import snapshot_download

import pdray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = """<|im_start|>user
A lighthouse keeper lives alone on a rock in the North Sea. Each night she climbs a hundred steps to light the \
lamp, and each morning she writes down the weather and the ships that have passed. One day a bottle washes ashore \
with a letter inside. Tell the rest of the story in three sentences.<|im_end|>
<|im_start|>assistant
"""
PARAMS = pdray.SamplingParams(max_new_tokens=80, temperature=0, repetition_penalty=1.1)


def show_transfers(engine: pdray.Engine) -> None:
    for node in engine.nodes():
        sent, received = node["kv_bytes_sent"], node["kv_bytes_received"]
        print(f"  {node['name']:9} (pid {node['pid']}) sent {sent:9,} and received {received:9,} bytes of KV over UCX")


def main() -> None:
    print(f"Starting {MODEL} on one prefill and one decode actor...", flush=True)
    # A trainer would save new weights. The demo reloads the same ones under a new name.
    folder = snapshot_download(MODEL, allow_patterns="model.safetensors")
    with pdray.launch(MODEL, prefill=1, decode=1) as engine:
        print("\nA story about a lighthouse:\n")
        for piece in engine.stream(PROMPT, PARAMS):
            print(piece.text, end="", flush=True)
        print("\n")
        show_transfers(engine)

        print("\nThe same again, with a pause, an update and a continue in the middle:\n")
        for count, piece in enumerate(engine.stream(PROMPT, PARAMS), 1):
            print(piece.text, end="", flush=True)
            if count == 10:
                engine.pause_generation("retract")
                print(" [paused]", end="", flush=True)
                engine.update_weights_from_disk(folder, weight_version="1")
                print("[updated]", end="", flush=True)
                engine.continue_generation()
        print("\n")
        for version, start, end in piece.weight_versions:
            print(f"  tokens {start} to {end - 1} came from weight version {version!r}")
        show_transfers(engine)


if __name__ == "__main__":
    main()
