"""How a new user of each library would build a small model and its data. Nothing is downloaded."""

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader


class Recipe:
    """`path` is the one that `execution="auto"` takes, as docs/compatibility.md lists it."""

    package, fitness = L, None

    def load(self, path):
        return type(self.build()).load_from_checkpoint(path, weights_only=False)


class Forecasting(Recipe):
    distribution, path, relative = "pytorch-forecasting", "looped", False

    def __init__(self):
        from pytorch_forecasting import TimeSeriesDataSet

        time, series = np.tile(np.arange(30), 2), np.repeat(["a", "b"], 30)
        frame = pd.DataFrame({"time": time, "series": series, "value": np.sin(time / 3) + (series == "b")})
        lengths = {"max_encoder_length": 6, "max_prediction_length": 2, "add_relative_time_idx": self.relative}
        self.rows = TimeSeriesDataSet(
            frame, "time", "value", ["series"], time_varying_unknown_reals=["value"], **lengths
        )

    def build(self):
        from pytorch_forecasting import NBeats

        return NBeats.from_dataset(self.rows, widths=[8, 8], num_blocks=[1, 1], dropout=0.0, learning_rate=1e-2)

    def data(self, shuffle):
        return [self.rows.to_dataloader(train=False, batch_size=16, shuffle=each) for each in (shuffle, False)]

    def predict(self, model):
        return model(next(iter(self.data(False)[1]))[0])["prediction"]


class FusionTransformer(Forecasting):
    relative = True

    def build(self):
        from pytorch_forecasting import TemporalFusionTransformer

        return TemporalFusionTransformer.from_dataset(self.rows, hidden_size=4, dropout=0.0, learning_rate=1e-2)


class Tabular(Recipe):
    distribution, path, package, fitness = "pytorch-tabular", "vectorized", pl, "valid_loss"

    def __init__(self):
        from pytorch_tabular import TabularModel
        from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
        from pytorch_tabular.models import CategoryEmbeddingModelConfig

        size, kind = np.random.randn(80), np.random.choice(["p", "q", "r"], 80)
        frame = pd.DataFrame({"size": size, "kind": kind, "price": 2 * size + (kind == "q")})
        self.front = TabularModel(
            data_config=DataConfig(target=["price"], continuous_cols=["size"], categorical_cols=["kind"]),
            model_config=CategoryEmbeddingModelConfig(task="regression", layers="8", learning_rate=1e-2),
            optimizer_config=OptimizerConfig(),
            trainer_config=TrainerConfig(batch_size=16, accelerator="cpu"),
            verbose=False,
        )
        self.module = self.front.prepare_dataloader(frame[:64], frame[64:])

    def build(self):
        return self.front.prepare_model(self.module)

    def data(self, shuffle):
        return DataLoader(self.module.train_dataset, 16, shuffle=shuffle), self.module.val_dataloader()

    def predict(self, model):
        return model(next(iter(self.module.val_dataloader())))["logits"]

    def load(self, path):
        from omegaconf import OmegaConf

        inferred = OmegaConf.structured(self.module.update_config(self.front.config))
        return type(self.build()).load_from_checkpoint(path, config=self.front.config, inferred_config=inferred)


class Bert(L.LightningModule):
    def __init__(self, config):
        from transformers import BertForSequenceClassification

        super().__init__()
        self.save_hyperparameters(logger=False)
        self.bert = BertForSequenceClassification(config)

    def training_step(self, batch, batch_idx):
        return self.bert(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.bert(**batch).loss)

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        scheduler = get_linear_schedule_with_warmup(optimizer, 2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class HuggingFace(Recipe):
    distribution, path = "transformers", "vectorized"

    def __init__(self):
        masks = (torch.arange(6) < torch.randint(2, 7, (32, 1))).long()
        pairs = zip(torch.randint(1, 20, (32, 6)) * masks, masks, strict=True)
        self.rows = [{"input_ids": ids, "attention_mask": mask, "labels": (ids[0] > 5).long()} for ids, mask in pairs]

    def build(self):
        from transformers import BertConfig

        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return Bert(BertConfig(vocab_size=20, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes))

    def data(self, shuffle):
        return DataLoader(self.rows, 8, shuffle=shuffle), DataLoader(self.rows, 16)

    def predict(self, model):
        return model.bert(**next(iter(self.data(False)[1]))).logits


class Chemprop(Recipe):
    distribution, path = "chemprop", "looped"

    def __init__(self):
        from chemprop.data import MoleculeDatapoint, MoleculeDataset

        molecules = [("C" * size + end, size / 4 + len(end)) for size in range(1, 9) for end in ("", "O", "CN")]
        self.rows = MoleculeDataset([MoleculeDatapoint.from_smi(smiles, np.array([y])) for smiles, y in molecules])

    def build(self):
        from chemprop import models, nn

        return models.MPNN(
            nn.BondMessagePassing(d_h=8), nn.MeanAggregation(), nn.RegressionFFN(input_dim=8, hidden_dim=8)
        )

    def data(self, shuffle):
        from chemprop.data import build_dataloader

        return [build_dataloader(self.rows, 8, shuffle=each) for each in (shuffle, False)]

    def predict(self, model):
        return model(next(iter(self.data(False)[1])).bmg)

    def load(self, path):
        return type(self.build()).load_from_checkpoint(path)


class Darts(Recipe):
    distribution, path, package = "darts", "vectorized", pl

    def __init__(self):
        from darts import TimeSeries

        self.series = TimeSeries.from_values(np.sin(np.arange(60, dtype=np.float32) / 3))

    def parts(self, shuffle=False):
        """Darts builds its module and its data inside `fit`, and hands them to the Trainer."""
        from darts.models import NHiTSModel

        class Intercepts(pl.Trainer):
            def fit(self, model, datamodule, **_):
                found.extend([model, datamodule])

        found, self.seed = [], getattr(self, "seed", 0) + 1
        front = NHiTSModel(6, 2, num_stacks=1, layer_widths=8, dropout=0.0, batch_size=16, random_state=self.seed)
        options = {"trainer": Intercepts(logger=False), "dataloader_kwargs": {"shuffle": shuffle}}
        front.fit(self.series, val_series=self.series, **options)
        return found

    def build(self):
        return self.parts()[0]

    def data(self, shuffle):
        return self.parts(shuffle)[1:]

    def predict(self, model):
        return torch.tensor(pl.Trainer(logger=False).validate(model, *self.data(False), verbose=False)[0]["val_loss"])


class GluonTS(Recipe):
    distribution, path = "gluonts", "vectorized"

    def __init__(self):
        from gluonts.dataset.common import ListDataset
        from gluonts.torch import DeepAREstimator

        self.estimator = DeepAREstimator(
            "h",
            2,
            6,
            num_layers=1,
            hidden_size=4,
            dropout_rate=0.0,
            lags_seq=[1, 2],
            batch_size=8,
            num_batches_per_epoch=3,
            lr=1e-2,
        )
        rows = [{"start": "2020-01-01", "target": np.sin(np.arange(40) / 3) + level} for level in range(3)]
        self.rows = self.estimator.create_transformation().apply(ListDataset(rows, "h"), is_train=True)

    def build(self):
        return self.estimator.create_lightning_module()

    def data(self, shuffle):
        train = self.estimator.create_training_data_loader(self.rows, self.build())
        validation = self.estimator.create_validation_data_loader(self.rows, self.build())
        if not shuffle:  # it draws its windows at random
            self.drawn = train = getattr(self, "drawn", None) or DataLoader(list(train), None)
        return train, validation

    def predict(self, model):
        return model.model.loss(**next(iter(self.data(False)[1])))

    def load(self, path):
        model = self.build()
        return type(model).load_from_checkpoint(path, **model.__init_args__)


RECIPES = [Forecasting, FusionTransformer, Tabular, HuggingFace, Chemprop, Darts, GluonTS]
