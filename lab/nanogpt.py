"""For people who come from nanoGPT: its keys and presets that have another name here."""

COUNTERPARTS = {
    "dataset": "give data, which takes shakespeare, fineweb-edu, a file, or nanoGPT's folder of train.bin and val.bin",
    "eval_iters": "give eval_tokens, which is eval_iters * batch_size * block_size",
    "eval_only": "run eval.py on the checkpoint",
    "always_save_checkpoint": "leave it out: the latest checkpoint is always kept, every checkpoint_interval updates",
    "wandb_log": "give wandb=online or wandb=disabled",
    "decay_lr": "give decay_share; 0 keeps the learning rate constant",
    "lr_decay_iters": "give decay_share, the last share of max_iters, over which the learning rate falls",
    "min_lr": "leave it out: the learning rate falls linearly to zero, over decay_share",
    "backend": "leave it out: it is NCCL on GPUs and gloo on CPUs",
    # Of its sample.py. A script that has one of these as its own never looks here.
    "start": "give prompt, or prompt_file for FILE:",
    "out_dir": "give the run folder as the first argument",
    "init_from": "give the run folder, or hf:openai-community/gpt2, as the first argument",
    "dtype": "leave it out: this runs in float32",
    "compile": "leave it out: this is never compiled",
}
PRESETS = {
    "train_shakespeare_char": "--data=shakespeare --tokenizer=char",
    "train_gpt2": "learned gpt2_124m",
    "finetune_shakespeare": "--init_from=hf:openai-community/gpt2 --data=shakespeare",
    "eval_gpt2": "eval.py hf:openai-community/gpt2",
}
MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
