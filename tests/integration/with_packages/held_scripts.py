"""Runs scripts that resume by themselves, with the stock framework and again as a held job that is killed.

It takes a folder, a framework and the scripts' names. Each start is a fork, so the framework is imported only once.
"""

import gc
import importlib
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.data import BatchSampler, DataLoader

from elasticjob.training.errors import CannotResume
from elasticjob.training.frameworks import loading

FOLDER, FRAMEWORK, *SCRIPTS = sys.argv[1:]
ROWS = [{"x": torch.tensor([float(number), 1]).sin()} for number in range(16)]


def event(name):
    """Counts steps, and kills a held job at each of its script's events, once."""
    with Path("events").open("a") as file:
        print(name, file=file)
    count = Path("events").read_text().split().count(name)
    if is_held and f"{name} {count}" in kills:
        os._exit(9)
    if is_held and f"{name} {count} raises" in kills:
        raise ConnectionError


class Model(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(2, 4), torch.nn.Dropout(0.3))

    def forward(self, x):
        event("step" if self.training else "evaluation")
        return {"loss": super().forward(x).float().square().mean()}


def starts():
    return Path("events").read_text().split().count("start")


def with_transformers(model, steps, path, rate=0.05, batch=4, folder="out", optimizers=None, clipping=1.0, **more):
    from transformers import Trainer, TrainingArguments

    options = {"save_steps": 3, "per_device_train_batch_size": batch, "learning_rate": rate, "report_to": []} | more
    arguments = TrainingArguments(folder, max_steps=steps, use_cpu=True, max_grad_norm=clipping, **options)
    trainer = Trainer(model, arguments, None, ROWS, ROWS, optimizers=optimizers() if optimizers else (None, None))
    trainer.evaluate = lambda **_: {"eval_loss": trainer.state.global_step}  # so the first checkpoint is the best
    trainer._save_rng_state = lambda folder, save=trainer._save_rng_state: (event("save"), save(folder))
    trainer.train(resume_from_checkpoint=path)


def with_lightning(model, steps, path, rate=0.05, batch=4, keeps_best=False, seed=1, callbacks=(), **more):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_epoch_end(self):
            self.log("loss", float(self.current_epoch))

        def configure_optimizers(self):
            if "optimizers" in more:
                return [[made] for made in more["optimizers"]()]
            return torch.optim.Adam(self.parameters(), self.rate)

    if "rate_on_resuming" in more:
        Module.on_load_checkpoint = lambda self, _: setattr(self, "rate", more["rate_on_resuming"] or rate)
    module = Module()
    module.model, module.rate = model, rate
    if seed:
        torch.manual_seed(seed)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", "checkpoint-{step}", every_n_train_steps=3)
    if keeps_best:  # in the default logger's folder, which is another in each start
        saving = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
    options = {"callbacks": [saving, *callbacks], "logger": keeps_best, "gradient_clip_val": more.get("clipping")}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, **options)
    if "rate_after_a_search" in more:
        lightning.pytorch.tuner.Tuner(trainer).lr_find(module, DataLoader(ROWS, 4), num_training=2, attr_name="rate")
        module.rate = more["rate_after_a_search"]
    trainer.fit(module, more.get("loader") or DataLoader(ROWS, batch, shuffle=True), ckpt_path=path)
    if keeps_best:
        best = Path(trainer.logger.log_dir, "checkpoints", Path(saving.best_model_path).name)
        module.load_state_dict(torch.load(best)["state_dict"])


def newest():
    return max(map(str, Path("out").glob("checkpoint-*")), default=None, key=os.path.getmtime)


def stage(model, name, **more):
    if Path(name).exists():
        model.load_state_dict(torch.load(name))
    else:
        train(model, 8, None, **more)
        torch.save(model.state_dict(), name)
        event("stage")


def skips_a_line(model):
    stage(model, "first")
    stage(model, "second")


def skips_a_turn(model):
    for name in ("first", "second"):
        stage(model, name)


def skips_an_unnamed_turn(model):
    names = ["first", "second"]
    while names:
        stage(model, names.pop(0))


def skips_a_turn_of_map(model):
    list(map(lambda name: stage(model, name), ("first", "second")))  # noqa: C417


def skips_a_call_in_one_line(model):
    _ = stage(model, "first"), stage(model, "second")


def counts_only_the_turns_left(model):
    for _turn, name in enumerate([name for name in ("first", "second") if not Path(name).exists()]):
        if name == "second":
            model.load_state_dict(torch.load("first"))
        stage(model, name)


def saves_its_config(model):
    from lightning.pytorch.cli import SaveConfigCallback

    parser = SimpleNamespace(save=lambda _, path, **__: Path(path).touch())
    train(model, 8, None, callbacks=[SaveConfigCallback(parser, {})])


def seeds_once(model):
    stage(model, "first", seed=None)
    stage(model, "second", seed=None)


def draws_another_rate_in_each_start(model):
    for _trial in range(1):
        rate = 0.2 if is_held and starts() == 1 else 0.05
        train(model, 8, None, rate=rate)


def draws_in_the_call(model):
    for _trial in range(1):
        train(model, 8, None, warmup_steps=2 if is_held and starts() == 1 else 4)


def notes_the_time_in_a_loop(model):
    for _attempt in range(1):
        start_time, name = time.time(), f"run-{time.time_ns()}"  # noqa: F841
        train(model, 8, None)


def resumes_another_trials_checkpoint(model):
    for _trial in range(1):
        model[1].p = dropout = 0.1 if is_held and starts() == 1 else 0.3  # noqa: F841
        train(model, 8, newest())


def collects_its_losses(model):
    losses = []
    for fold in range(2):
        train(model if fold else Model(), 6, None, folder=f"out{fold}")
        losses.append(starts())


def is_edited_in_a_loop(model):
    sys.argv = ["train.py", f"--dropout={0.1 * starts()}"]
    for _fold in range(1):
        model[1].p = dropout = 0.1 * starts()  # noqa: F841
        train(model, 8, None)


def run_out_of_memory_above_4(_, arguments, keywords):
    if len(keywords["x"]) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory.")


def lets_trainer_find_a_batch_size(model):
    model.register_forward_pre_hook(run_out_of_memory_above_4, with_kwargs=True)
    train(model, 8, None, batch=5, auto_find_batch_size=True)


def finds_a_batch_size(model):
    model.register_forward_pre_hook(run_out_of_memory_above_4, with_kwargs=True)
    for batch in (8, 4):
        with suppress(torch.OutOfMemoryError):
            train(model, 8, None, batch=batch)
            break


def has_its_rate_edited(model):
    try:
        train(model, 8, None, rate=0.05 * starts())
    except Exception:  # as a script does that falls back to a fresh start
        train(model, 8, None)


def has_its_batch_size_edited(model):
    train(model, 8, newest(), batch=2 * starts())


def in_groups(model, rate_of_bias=0.01, step_size=2):
    optimizer = torch.optim.Adam([{"params": model[0].weight}, {"params": model[0].bias, "lr": rate_of_bias}], 0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, step_size)


def has_a_groups_rate_edited(model):
    train(model, 8, None, optimizers=lambda: in_groups(model, rate_of_bias=0.01 * starts()))


def has_its_schedule_edited(model):
    train(model, 8, None, optimizers=lambda: in_groups(model, step_size=starts()))


def has_its_clipping_edited(model):
    os.environ["ELASTICJOB_TRAINER"] = str(starts())
    train(model, 8, None, clipping=0.5 * starts())


def has_something_else_edited(model):
    sys.argv = ["train.py", f"--verbosity={starts()}"]
    train(model, 12, None, optimizers=lambda: in_groups(model, step_size=1))


def has_its_rate_edited_after_a_search(model):
    Path("run-2027-01-01.yaml").write_text(f"rate: {0.05 * starts()}")
    sys.argv = ["train.py", "--config=run-2027-01-01.yaml"]
    train(model, 16, None, rate_after_a_search=0.05 * starts())


def has_its_batch_sampler_edited(model):
    train(model, 8, None, loader=DataLoader(ROWS, batch_sampler=BatchSampler(range(16), 2 * starts(), False)))


def loads_its_own_rate(model):
    train(model, 8, None, rate_on_resuming=0.5)


def loads_its_own_state_and_is_edited(model):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/config.yaml").write_text(f"rate: {0.05 * starts()}")
    train(model, 8, None, rate=0.05 * starts(), rate_on_resuming=None)


def keeps_the_best_of_each_fold(model):
    for fold, trained in enumerate([model, Model()]):
        best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
        train(trained, 9, None, seed=fold, **best)


def loads_its_best(model):
    train(model, 16, None, keeps_best=True)


def tries_to_resume(model):
    try:
        train(model, 8, "out/checkpoint-step=3.ckpt")
    except FileNotFoundError:
        train(model, 8, None)


def loads_the_weights_itself(model):
    from safetensors.torch import load_file

    if path := newest():
        model.load_state_dict(load_file(f"{path}/model.safetensors"))
    train(model, 8, None, save_only_model=True)


def repeats_both(model):
    train(model, 8, None)
    train(model, 7, None)


def resumes_in_another_line(model):
    if path := newest():
        train(model, 8, path)
    else:
        train(model, 8, None)
    event("export")


def inside_autocast(model):
    with torch.autocast("cpu"):
        train(model, 8, newest())


def on_an_unknown_release(model):
    held._NEEDED += ("a_name_that_it_lacks",)
    train(model, 8, newest())


def goes_on_from_an_earlier_job(model):
    if not newest():
        stock_train(Model(), 3)
    train(model, 8, newest())


def stock_train(model, steps):
    if not (child := os.fork()):
        setattr(framework.Trainer, method, stock)
        train(model, steps, None)
        os._exit(0)
    os.waitpid(child, 0)


KILLS = {
    "skips_a_line": ["stage 1", "step 13"],
    "skips_a_turn": ["stage 1", "step 13"],
    "skips_an_unnamed_turn": ["stage 1"],
    "skips_a_turn_of_map": ["stage 1", "step 13"],
    "skips_a_call_in_one_line": ["stage 1", "step 13"],
    "counts_only_the_turns_left": ["stage 1"],
    "saves_its_config": ["step 5"],
    "seeds_once": ["step 10 raises"],
    "draws_another_rate_in_each_start": ["step 5", "step 10"],
    "draws_in_the_call": ["step 5"],
    "notes_the_time_in_a_loop": ["step 5"],
    "resumes_another_trials_checkpoint": ["step 5"],
    "collects_its_losses": ["step 11"],
    "is_edited_in_a_loop": ["step 5"],
    "lets_trainer_find_a_batch_size": ["step 5"],
    "finds_a_batch_size": ["step 5"],
    "has_its_rate_edited": ["step 5"],
    "has_its_batch_size_edited": ["step 5"],
    "has_a_groups_rate_edited": ["step 5"],
    "has_its_schedule_edited": ["step 5"],
    "has_its_clipping_edited": ["step 5"],
    "has_something_else_edited": ["step 8", "step 13"],
    "has_its_rate_edited_after_a_search": ["step 12"],
    "has_its_batch_sampler_edited": ["step 5"],
    "loads_its_own_rate": ["step 5"],
    "loads_its_own_state_and_is_edited": ["step 5"],
    "keeps_the_best_of_each_fold": ["step 14"],
    "loads_its_best": ["step 10"],
    "tries_to_resume": ["step 5"],
    "loads_the_weights_itself": ["step 5"],
    "repeats_both": ["step 13"],
    "resumes_in_another_line": ["export 1"],
    "inside_autocast": ["step 5"],
    "on_an_unknown_release": ["step 5"],
    "goes_on_from_an_earlier_job": ["save 2"],
}
module, adapter, method, train = {
    "transformers": ("transformers.trainer", "trainer", "train", with_transformers),
    "lightning": ("lightning.pytorch.trainer.trainer", "lightning", "fit", with_lightning),
}[FRAMEWORK]
importlib.import_module("torch._dynamo")  # which each optimizer would import
gc.disable()  # or each fork would copy all that has been imported
framework = importlib.import_module(module)
stock = getattr(framework.Trainer, method)
held = importlib.import_module(f"elasticjob.training.frameworks.{adapter}.held")


def fork_each_start():
    """Returns in each child, so that no loop is on a script's stack."""
    for script in SCRIPTS:
        for is_held in (False, True):
            (folder := Path(FOLDER, script, "held" if is_held else "stock")).mkdir(parents=True)
            os.chdir(folder)
            while child := os.fork():
                if not os.waitpid(child, 0)[1]:
                    break
            else:
                return script, is_held
    return sys.exit()


script, is_held = fork_each_start()
kills = KILLS[script]
event("start")
try:
    if is_held:
        loading.steps_taken = starts() - 1
        held.adapt(framework)
    globals()[script](model := Model())
    torch.save(model.state_dict(), "weights.pt")
except CannotResume as error:
    Path("error").write_text(str(error))
except ConnectionError:
    os._exit(9)
except BaseException:
    traceback.print_exc()
os._exit(0)
