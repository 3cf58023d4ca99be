"""A program that trains a tiny model through a real trainer, while its stand-in GPU draws a known power.

python training.py huggingface|lightning|pytorch_lightning [JSON of options]
"""

import importlib
import json
import os
import sys
import time

import torch

TRAIN_W, EVALUATE_W, PASS_S, BATCH, LENGTH = 400, 900, 0.04, 2, 8
OPTIONS = {"steps": 60, "accumulate": 1, "ranks": 1, "fail_at": None, "tensor": 1} | json.loads(
    "".join(sys.argv[2:]) or "{}"
)
EXAMPLES = [{"input_ids": torch.arange(LENGTH)}] * 1000


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.passes = torch.nn.Embedding(LENGTH, 4), 0

    def forward(self, input_ids, return_loss=True):
        rank, self.passes = int(os.environ.get("LOCAL_RANK", 0)), self.passes + 1
        if self.passes == OPTIONS["fail_at"]:
            raise KeyError("the model failed")
        with open(f"{os.environ['STAND_IN_GPUS']}/{rank}/power", "a") as file:  # noqa: PTH123
            file.write(f"{time.time():.6f} {(TRAIN_W if self.training else EVALUATE_W) + 100 * rank}\n")
        time.sleep(PASS_S)
        return {"loss": self.embedding(input_ids).square().mean()}


def huggingface():
    import transformers

    from tracemerge.callbacks.huggingface import EnergyCallback

    arguments = transformers.TrainingArguments(
        "run",
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        gradient_accumulation_steps=OPTIONS["accumulate"],
        max_steps=OPTIONS["steps"],
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=OPTIONS["steps"] * 2 // 3,
        save_steps=OPTIONS["steps"] * 2 // 3,
        report_to="tensorboard",
        include_num_input_tokens_seen="all",
        ddp_backend="gloo" if OPTIONS["ranks"] > 1 else None,
    )
    trainer = transformers.Trainer(Model(), arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:40])
    trainer.model._tp_size = OPTIONS["tensor"]  # as from_pretrained(tp_plan=...) sets it
    trainer.add_callback(EnergyCallback(trainer))
    trainer.train()
    trainer.save_state()
    trainer.evaluate(EXAMPLES[:4])


def lightning(package):
    framework = importlib.import_module(package)
    from tracemerge.callbacks.lightning import EnergyCallback

    class Module(framework.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch)["loss"])
            return loss

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class TensorParallel(getattr(framework, "pytorch", framework).strategies.DDPStrategy):
        """Feeds its ranks as ModelParallelStrategy does, which needs GPUs."""

        distributed_sampler_kwargs = property(lambda self: {"num_replicas": 1, "rank": 0})

    trainer = framework.Trainer(
        strategy=TensorParallel() if OPTIONS["tensor"] > 1 else "auto",
        default_root_dir="run",
        accelerator="cpu",
        devices=OPTIONS["ranks"],
        max_steps=OPTIONS["steps"],
        accumulate_grad_batches=OPTIONS["accumulate"],
        log_every_n_steps=5,
        val_check_interval=OPTIONS["steps"] * OPTIONS["accumulate"] * 2 // 3,
        callbacks=[EnergyCallback()],
    )
    trainer.fit(Module(), *(torch.utils.data.DataLoader(examples, BATCH) for examples in (EXAMPLES, EXAMPLES[:40])))


if __name__ == "__main__":
    huggingface() if sys.argv[1] == "huggingface" else lightning(sys.argv[1])
