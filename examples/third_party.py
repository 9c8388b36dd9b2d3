"""Tune pytorch-forecasting's N-BEATS, unmodified, in one fit. Needs `pip install pytorch-forecasting`."""

import lightning as L
import numpy as np
import pandas as pd
from pytorch_forecasting import NBeats, TimeSeriesDataSet

from lightning_particles import LogUniform, SwarmModule

L.seed_everything(0)
time = np.arange(600)
frame = pd.DataFrame({"time": time, "series": "a", "value": np.sin(time / 3) + np.sin(time / 11)})
lengths = {"max_encoder_length": 24, "max_prediction_length": 6, "time_varying_unknown_reals": ["value"]}
past = TimeSeriesDataSet(frame[:450], "time", "value", ["series"], **lengths)
future = TimeSeriesDataSet.from_dataset(past, frame[450:])
train, validation = past.to_dataloader(batch_size=32), future.to_dataloader(train=False, batch_size=128)

model = NBeats.from_dataset(past, widths=[16, 32], num_blocks=[1, 1])
swarm = SwarmModule(model, particles=4, search={"lr": LogUniform(1e-4, 1e-1)}, every_n_steps=10)
for name, module in (("The library's default", model), ("The swarm", swarm)):
    trainer = L.Trainer(max_epochs=10, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, train, validation)
    print(f"{name}: validation loss {trainer.validate(module, validation, verbose=False)[0]['val_loss']:.3f}")
print("The best rate:", swarm.best_hyperparameters["lr"])
