# A study with no training, for eval.py: GPT-2's use of word order, and SmolLM-135M past its 2,048 tokens.
_smol = "hf:HuggingFaceTB/SmolLM-135M --samples=4"
_methods = "--extend=plain,linear,ntk,yarn,crop"
calls = [
    "hf:openai-community/gpt2 --probes=order --lengths=256 --samples=8",
    f"{_smol} --probes=length --lengths=2048,4096,8192 {_methods}",
    f"{_smol} --probes=recall --lengths=8208 {_methods}",  # a distance of 8,192 and the span of 16
    # The default factor maps the span to the very edge of the training length. This one leaves room.
    f"{_smol} --probes=recall --lengths=4112 --reach=8208 --extend=linear:factor=4,ntk:factor=4,yarn:factor=4",
]
