import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from support.events import read_scalars, read_texts
from support.lightning_toys import NAN, Module, from_step, make_loader, make_trainer
from support.stops import named_indices
from trainhealth import NonFiniteLossError, Watchdog
from trainhealth.integrations.lightning import HealthCallback


def stop(trainer, *arguments, **options):
    with pytest.raises(NonFiniteLossError) as caught:
        trainer.fit(*arguments, **options)
    return caught.value


class Recording(Watchdog):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.values = []

    def update(self, loss, step=None, tag="loss"):
        self.values.append((step, float(loss)))
        super().update(loss, step, tag)


class Manual(Module):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def test_every_step_is_watched_whatever_the_logging_interval(tmp_path):
    alerts = []
    trainer = make_trainer(tmp_path, Watchdog(3, alerts=alerts.append), log_every_n_steps=50)
    error = stop(trainer, Module(from_step(4)), make_loader())
    assert (error.first_step, error.step, error.count) == (4, 6, 3)
    assert trainer.logger.experiment.counts()["training_step/loss"].total == 7
    folder = trainer.logger.log_dir
    assert read_scalars(folder)["nonfinite/training_step/loss/nan"] == [(4, 1), (5, 2), (6, 3)]
    assert [alert.kind for alert in alerts] == ["stopped"]
    assert "[16, 17, 18, 19]" in alerts[0].message
    assert "[16, 17, 18, 19]" in read_texts(folder)["alerts/stopped/text_summary"][0][1]


@pytest.mark.parametrize("logger", [False, True])
def test_it_needs_no_logger_of_ours(tmp_path, logger):
    trainer = make_trainer(tmp_path, logger=logger)
    assert stop(trainer, Module(from_step(2)), make_loader()).step == 6


def test_validation_and_sanity_losses_are_counted_but_not_watched(tmp_path):
    trainer = make_trainer(tmp_path, Watchdog(1), val_check_interval=4)
    trainer.fit(Module(), make_loader(), make_loader(size=8))
    assert trainer.logger.experiment.counts()["val_loss"].nan == 4


def test_the_loss_may_come_in_a_dict(tmp_path):
    class Dict(Module):
        def training_step(self, batch):
            return {"loss": self.loss(batch), "other": NAN}

    assert stop(make_trainer(tmp_path), Dict(from_step(2)), make_loader()).first_step == 2


def test_a_skipped_step_neither_counts_nor_ends_a_streak(tmp_path):
    class Skipping(Module):
        def training_step(self, batch):
            return None if self.global_step == 3 else self.loss(batch)

    error = stop(make_trainer(tmp_path, Watchdog(3)), Skipping(from_step(2)), make_loader())
    assert (error.first_step, error.step) == (2, 5)


def test_a_module_that_returns_no_loss_for_its_dead_model_is_stopped(tmp_path):
    class Hiding(Module):
        def training_step(self, batch):
            if self.global_step == 2:
                next(self.parameters()).data.fill_(NAN)
            return loss if (loss := self.loss(batch)).isfinite() else None

    assert stop(make_trainer(tmp_path, max_steps=30), Hiding(), make_loader()).step == 15


@pytest.mark.parametrize("steps", [3, 30])
def test_it_says_once_that_it_sees_no_loss(tmp_path, logged, steps):
    class Silent(Module):
        def training_step(self, batch):
            return None

    make_trainer(tmp_path, max_steps=steps).fit(Silent(), make_loader())
    [warning] = logged()
    assert "seen no loss" in warning
    assert "Return the loss from training_step" in warning


def test_manual_optimization_need_not_return_its_loss(tmp_path):
    assert stop(make_trainer(tmp_path), Manual(from_step(2)), make_loader()).first_step == 2


def test_the_batch_that_spoils_a_step_accumulated_by_hand_is_the_one_named(tmp_path):
    class Accumulating(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    error = stop(make_trainer(tmp_path, Watchdog(2)), Accumulating(), make_loader(bad=[1]))
    assert named_indices(error) == [[0, 1, 2, 3]]


def test_accumulation_gives_one_value_a_step_even_for_a_short_last_one(tmp_path):
    watchdog = Recording()
    trainer = make_trainer(tmp_path, watchdog, accumulate_grad_batches=7, max_steps=6)
    trainer.fit(Module(), make_loader())
    assert watchdog.values == [(step, pytest.approx(1, abs=0.05)) for step in range(6)]


def test_one_bad_step_of_many_batches_is_no_streak(tmp_path):
    trainer = make_trainer(tmp_path, Watchdog(2), accumulate_grad_batches=8, max_steps=4)
    trainer.fit(Module(shown={1: NAN}), make_loader())
    assert trainer.logger.experiment.counts()["training_step/loss"].nan == 1


@pytest.mark.parametrize("kind", [Module, Manual])
def test_a_grad_scaler_that_is_finding_its_scale_causes_no_alarm(tmp_path, logged, kind):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**34)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    watchdog = Recording(1)
    make_trainer(tmp_path, watchdog, plugins=[plugin]).fit(kind(), make_loader())
    assert scaler.get_scale() < 2**28
    assert [value for _, value in watchdog.values] == pytest.approx([1] * 16, abs=0.05)
    assert not logged()


def test_a_gpu_is_waited_for_only_one_step_behind(tmp_path, device):
    class Probe(pl.Callback):
        def on_train_batch_end(self, *_):
            pending.append(len(device.queue))

    pending = []
    trainer = make_trainer(tmp_path, Watchdog(3), Probe(), logger=False, max_steps=8)
    error = stop(trainer, Module(from_step(5)), make_loader())
    assert pending == [1] * 8
    assert (error.first_step, error.step) == (5, 7)
    assert named_indices(error) == [[20, 21, 22, 23]]


@pytest.mark.parametrize(
    ("options", "accumulate"),
    [({}, 1), ({}, 3), ({"num_workers": 1, "persistent_workers": True}, 1)],
)
def test_the_error_names_the_indices_of_the_first_bad_batch(tmp_path, options, accumulate):
    class LaterEpoch(Module):
        def loss(self, batch):
            return super().loss(batch) * (NAN if self.current_epoch == 1 and 9 in batch[0] else 1)

    module = LaterEpoch()
    trainer = make_trainer(tmp_path, accumulate_grad_batches=accumulate, max_steps=60)
    error = stop(trainer, module, make_loader(shuffle=True, **options))
    assert named_indices(error) == [batch for batch in module.seen[16:32] if 9 in batch]


def test_each_of_several_loaders_is_named(tmp_path):
    class Two(Module):
        def training_step(self, batch):
            return self.loss(batch["a"]) + self.loss(batch["b"])

    loaders = {"a": make_loader(bad=[13]), "b": make_loader(size=4, batch_size=2)}
    assert named_indices(stop(make_trainer(tmp_path), Two(), loaders)) == [[12, 13, 14, 15], [2, 3]]


def test_it_says_why_a_stream_has_no_indices(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(make_loader(bad=[9]).dataset)

    error = stop(make_trainer(tmp_path), Module(), DataLoader(Stream(), batch_size=4))
    assert "unknown dataset indices, because an IterableDataset has none" in str(error)


def test_training_is_the_same_as_without_it(tmp_path):
    runs = []
    for callbacks in ([], [HealthCallback()]):
        module, loader = Module(), make_loader(shuffle=True)
        trainer = make_trainer(tmp_path, callbacks=callbacks, max_steps=40)
        trainer.fit(module, loader)
        runs.append((module.seen, module.layer.weight.tolist(), torch.rand(1)))
        assert isinstance(trainer.train_dataloader, DataLoader)
        assert trainer.train_dataloader.dataset is loader.dataset
        assert not {"save_checkpoint", "remove_checkpoint", "process_dataloader"} & {
            *vars(trainer),
            *vars(trainer.strategy),
        }
    assert runs[0] == runs[1]
    assert type(pickle.loads(pickle.dumps(trainer)).train_dataloader) is DataLoader


def test_a_second_run_is_not_judged_by_the_first(tmp_path):
    callback = HealthCallback(Watchdog(divergence="raise"))
    for level in (0, 100):
        trainer = make_trainer(tmp_path, callbacks=[callback], max_steps=40)
        trainer.fit(Module(shown=from_step(0, level)), make_loader())
    assert trainer.global_step == 40


def test_a_number_is_not_a_watchdog():
    with pytest.raises(TypeError, match=r"must be a Watchdog.*got 5"):
        HealthCallback(5)
