"""Fine-tunes the pretrained DistilGPT2 with LoRA through transformers' Trainer, jitted and then in eager torch.

The two runs differ in one line, `model = ft.jit(model)`. The text is the paragraphs of Python's reference manual,
which ships with Python, and each batch is padded to its longest. The jitted run starts from an empty cache of
kernels, and its time includes compiling. The first run downloads the weights (about 350 MB).
Exits with an error if the losses drift apart.
"""

import argparse
import os
import sys
import tempfile
import time
from pydoc_data.topics import topics

import transformers
from peft import LoraConfig, get_peft_model

import functrace as ft

TOLERANCE = 1e-3  # on the loss, in nats


def paragraphs(tokenizer, max_length):
    texts = dict.fromkeys(" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    examples = (tokenizer(text, verbose=False) for text in texts)
    return [x for x in examples if max_length // 4 <= len(x.input_ids) <= max_length]


def train(options, folder, jitted):
    """The loss at each step, and the seconds that all of them took."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    examples = paragraphs(tokenizer, options.max_length)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(model, lora)

    start = time.perf_counter()
    if jitted:
        model = ft.jit(model)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=3e-4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, train_dataset=examples)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds = time.perf_counter() - start
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument(
        "--max-length", type=int, default=96, help="of the paragraphs that are used, in tokens"
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUNCTRACE_CACHE_DIR"] = os.path.join(folder, "kernels")
        ours, our_seconds = train(options, folder, jitted=True)
        theirs, their_seconds = train(options, folder, jitted=False)

    print("step  functrace      eager")
    for step in sorted({0, *range(19, options.steps, 20), options.steps - 1}):
        print(f"{step + 1:4}  {ours[step]:9.5f}  {theirs[step]:9.5f}")
    print(f"time  {our_seconds:7.1f} s  {their_seconds:7.1f} s")
    differences = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"The largest difference in a step's loss is {max(differences):.1e}.")
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit(f"The losses differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
