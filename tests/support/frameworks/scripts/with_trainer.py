"""A plain Trainer script, as for a fixed cluster. It knows nothing of elasticjob, and only takes notes.

Its arguments are words that switch features on, and NAME=VALUE for TrainingArguments.
"""

import json
import os
import random
import sys

import torch
import transformers
from notes import DEVICE, FOLDER, note, save_shards
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

SAMPLES = int(os.environ.get("SAMPLES", 100))  # the last batch is short at any size
features = {word for word in sys.argv[1:] if "=" not in word}
settings = {name: json.loads(value) for name, _, value in (w.partition("=") for w in sys.argv[1:] if "=" in w)}
torch.set_num_threads(1)
if "unseeded" not in features:
    transformers.set_seed(0)

rows = [[index, *((index * 7 + place) % 50 for place in range(2 + index % 5))] for index in range(SAMPLES)]
dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.2 * ("dropout" in features))
sizes = {
    "vocab_size": SAMPLES + 50,
    "n_embd": int(os.environ.get("WIDTH", 16)),
    "n_layer": 1,
    "n_head": 2,
    "n_positions": 8,
}
model = GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=None, eos_token_id=None))
if "seq2seq" in features:
    sizes = {"vocab_size": SAMPLES + 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
if "renamed" in features:  # its experts are saved under other names
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=SAMPLES + 50, num_hidden_layers=1, num_local_experts=2, **sizes)
    model = transformers.MixtralForCausalLM(config)
if "lora" in features:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        share = torch.utils.data.get_worker_info()
        order = random.Random(None if "by_chance" in features else self.epoch).sample(rows, len(rows))
        return iter(order[share.id :: share.num_workers] if share else order)


def streamed():
    import datasets

    def from_files(files):
        return ({"input_ids": row} for file in files for row in rows[file::6])

    dataset = datasets.IterableDataset.from_generator(from_files, gen_kwargs={"files": list(range(6))})
    dataset = dataset.map(lambda row: note("read", 0) or row)
    return dataset.shuffle(0, buffer_size=10) if "buffered" in features else dataset


def turn_fsdp_on_for_cpus():
    """accelerate does that only for a GPU."""
    from accelerate.state import AcceleratorState, PartialState

    def make(state, *arguments, fsdp_plugin=None, **keywords):
        make_as_usual(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin:
            state.fsdp_plugin, state.distributed_type = fsdp_plugin, type(state.distributed_type).FSDP
            PartialState().distributed_type = state.distributed_type
            PartialState().device = state.device = torch.device("cpu")

    make_as_usual, AcceleratorState.__init__ = AcceleratorState.__init__, make
    # Under transformers 4, these come only from `accelerate launch`.
    config = settings["fsdp_config"]
    os.environ.update(FSDP_VERSION=str(config["version"]), FSDP_STATE_DICT_TYPE=config["state_dict_type"])


def collate(batch):
    """Rows differ in length, so the loss has to be weighted by tokens."""
    batch = [row["input_ids"] if isinstance(row, dict) else row for row in batch]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True, padding_value=-100)
    if features & {"stream", "streamed"}:  # accelerate joins all ranks' batches
        labels = torch.nn.functional.pad(labels, (0, 7 - labels.shape[1]), value=-100)
    if "masks" in features:
        labels[:, 2:][torch.rand(labels[:, 2:].shape) < 0.3 + 0.1 * random.random()] = -100
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def compute_metrics(found):
    guesses, labels = found.predictions[:, :-1].argmax(-1), found.label_ids[:, 1:]
    return {"score": float((guesses * (labels >= 0)).sum(1) @ range(len(labels))) / 1e3}


class Normalizer:
    """Divides by a running mean of the rank's own losses, which evaluations add to."""

    def __init__(self):
        self.usual = 1.0

    def divide(self, loss):
        self.usual = 0.5 * self.usual + 0.1 * loss.item()
        return loss / self.usual


normalizer = Normalizer() if "normalizes" in features else None


class Trainer(transformers.Seq2SeqTrainer if "seq2seq" in features else transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        note(
            "batch" if model.training else "evaluating", self.state.global_step + 1, inputs["input_ids"][:, 0].tolist()
        )
        if "gathers" in features:  # as TRL's trainers do, for their metrics
            self.accelerator.gather_for_metrics(inputs["attention_mask"].sum())
        if "autocasts" in features:  # which makes accelerate read its world size again
            with self.accelerator.autocast():
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if "own_loss" in features:
            outputs = model(**inputs)
            loss = normalizer.divide(outputs.loss) if normalizer else outputs.loss
            return (loss, outputs) if return_outputs else loss
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _get_train_sampler(self, *arguments):
        if "weighted" in features:  # by the global generator, which accelerate does not replace
            return torch.utils.data.WeightedRandomSampler([1 + row[0] % 3 for row in rows], SAMPLES)
        if "by_length" in features:
            return LengthGroupedSampler(4, lengths=list(map(len, rows)), generator=torch.Generator().manual_seed(1))
        return super()._get_train_sampler(*arguments)

    def _save_optimizer_and_scheduler(self, output_dir):
        note("saving", self.state.global_step)
        super()._save_optimizer_and_scheduler(output_dir)


class Notes(TrainerCallback):
    steps = 0

    def on_train_begin(self, args, state, control, **_):
        note("begin", 0)

    def on_epoch_begin(self, args, state, control, optimizer, **_):
        self.steps_of_epoch = []
        optimizer.param_groups[0]["weight_decay"] += 0.1
        torch.distributed.barrier()
        if "seeds_by_rank" in features:
            torch.manual_seed(state.global_step * args.world_size + args.process_index)

    def on_step_end(self, args, state, control, optimizer, **_):
        self.steps += 1
        self.steps_of_epoch.append(state.global_step)
        note("step", state.global_step, self.steps, state.max_steps, optimizer.param_groups[0]["lr"])

    def on_epoch_end(self, args, state, control, **_):
        note("epoch", state.global_step)

    def on_log(self, args, state, control, logs, **_):
        for name in {"loss", "grad_norm", "eval_loss", "eval_score", "num_input_tokens_seen"} & logs.keys():
            note(name, state.global_step, logs[name])

    def on_save(self, args, state, control, **_):
        note("saved", state.global_step)

    def on_train_end(self, args, state, control, **_):
        note("end", state.global_step)


kind = transformers.Seq2SeqTrainingArguments if "seq2seq" in features else transformers.TrainingArguments
defaults = {
    "output_dir": str(FOLDER / "out"),
    "num_train_epochs": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3 * int(os.environ["WORLD_SIZE"]),
    "adam_epsilon": 1e-3,  # or Adam would blow up the rounding of gradients that are zero
    "warmup_steps": 5,
    "max_grad_norm": 0.5,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 6,
    "save_total_limit": 2,
    "use_cpu": DEVICE == "cpu",
    "report_to": [],
}
if "saves_on_sigterm" in features and hasattr(kind, "enable_jit_checkpoint"):
    settings["enable_jit_checkpoint"] = True
args = kind(**defaults | settings)
with args.main_process_first(local=False):
    if args.process_index == 0:
        (FOLDER / "prepared").touch()
    assert (FOLDER / "prepared").exists()
if "scatters" in features:
    torch.distributed.scatter_object_list([None], ["a part"] * args.world_size)

if "lacks_a_name" in features:
    del transformers.Trainer._load_scaler
callbacks = [Notes(), *([transformers.EarlyStoppingCallback(6, 1e3)] if "stops_early" in features else [])]
data = Stream() if "stream" in features else streamed() if "streamed" in features else rows
if "fsdp" in settings and DEVICE == "cpu":
    turn_fsdp_on_for_cpus()
trainer = Trainer(model, args, collate, data, eval_dataset=rows[:24], callbacks=callbacks)
if "scores" in features:  # its last batches are padded, at any size
    trainer.eval_dataset, trainer.compute_metrics = rows[:19], compute_metrics
if "evaluates_first" in features:
    trainer.evaluate()
if "stock" in features:
    # Or accelerate 1.16 would leave DDP out after an evaluation.
    vars(model).pop("_is_accelerate_prepared", None)
    # To resume, transformers 4.57 asks for a device "cpu:0" that torch lacks.
    torch.serialization.register_package(1, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
result = trainer.train(resume_from_checkpoint=os.environ.get("RESUME_FROM"))
trainer.save_model(FOLDER / "final")
note("result", result.global_step, result.training_loss, trainer.evaluate()["eval_loss"])
if "fsdp" in settings:
    save_shards(trainer.model)
note("frozen", 0, sum(float(p.sum()) for p in model.parameters() if not p.requires_grad))
note("after", 0, trainer.is_world_process_zero())
