# A study with no training, for eval.py: GPT-2's use of word order, and SmolLM-135M past its 2,048 tokens.
_smol = "hf:HuggingFaceTB/SmolLM-135M --samples=2"
calls = [
    "hf:openai-community/gpt2 --probes=order --lengths=64 --samples=6",
    f"{_smol} --probes=length --lengths=2048,4096,8192 --extend=plain,linear,ntk,yarn,crop",
    f"{_smol} --probes=recall --extend=plain,yarn",
]
