"""Lightning makes the steps of a plain loop, also across a checkpoint."""

import lightning
import pytest
import torch
from torch import nn

import optx
import optx_torch
from parity_tests.support.twins import recipe_for

RECIPE = recipe_for(optx.Muon(), steps=6, clip_norm=0.1)
BATCHES = list(torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)))


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        self.net[0].requires_grad_(False)

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)

    def configure_optimizers(self):
        return optx_torch.configure_optimizers(RECIPE, self)


def fit(module, epochs, checkpoint=None, **options):
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", barebones=True, **options)
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("stop", [1, 2])
def test_lightning_with_a_layer_that_is_unfrozen_after_an_epoch(tmp_path, stop):
    plain, resumed = Regressor(), Regressor()
    optimizer, scheduler = optx_torch.build(RECIPE, plain)
    for step, batch in enumerate(3 * BATCHES):
        plain.net[0].requires_grad_(step >= 3)
        plain.training_step(batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    fit(Regressor(), stop).save_checkpoint(tmp_path / "last.ckpt")
    fit(resumed, 3, tmp_path / "last.ckpt")
    torch.testing.assert_close(resumed.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_lightnings_own_clipping_is_refused_where_it_changes_the_run():
    with pytest.raises(optx.OptxError, match=r"gradient_clip_val=0\.05"):
        fit(Regressor(), 1, gradient_clip_val=0.05)


def test_lightnings_default_of_one_scheduler_step_an_epoch_changes_nothing():
    class ByEpoch(Regressor):
        def configure_optimizers(self):
            optimizer, scheduler = optx_torch.build(RECIPE, self)
            return [optimizer], [scheduler]

    by_epoch, by_step = ByEpoch(), Regressor()
    assert fit(by_epoch, 2).optimizers[0].learning_rate == RECIPE.schedule(5)
    fit(by_step, 2)
    torch.testing.assert_close(by_epoch.state_dict(), by_step.state_dict(), rtol=0, atol=0)


def test_a_batch_that_lightning_skips_is_no_update():
    class Skipping(Regressor):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch)

    plain, skipping = Regressor(), Skipping()
    optimizer, _ = optx_torch.build(RECIPE, plain)
    for batch in BATCHES[::2]:
        plain.training_step(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    fit(skipping, 1)
    torch.testing.assert_close(skipping.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_lightnings_fine_tuning_callback_resumes_after_it_has_added_a_group(tmp_path):
    class Unfreezing(lightning.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=0.05)
            if epoch > 1:  # Lightning freezes it again on resuming.
                self.make_trainable(module.net[0])

    class Tuned(Regressor):
        def on_train_epoch_start(self):
            pass

    straight, resumed = Tuned(), Tuned()
    fit(straight, 3, callbacks=[Unfreezing()])
    fit(Tuned(), 2, callbacks=[Unfreezing()]).save_checkpoint(tmp_path / "last.ckpt")
    fit(resumed, 3, tmp_path / "last.ckpt", callbacks=[Unfreezing()])
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
