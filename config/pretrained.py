# A study with no training, for eval.py: GPT-2's use of word order, and SmolLM-135M past its 2,048 tokens.
_smol = "hf:HuggingFaceTB/SmolLM-135M --samples=4 --extend=plain,linear,ntk,yarn,crop"
calls = [
    "hf:openai-community/gpt2 --probes=order --lengths=256 --samples=8",
    f"{_smol} --probes=length --lengths=2048,4096,8192",
    f"{_smol} --probes=recall --lengths=8208",  # a distance of 8,192 and the span of 16
]
