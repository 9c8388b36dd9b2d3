"""Fit with TensorBoard, and read back what it would show."""

from html.parser import HTMLParser

from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from tests.support.basics import loader, val_loader
from tests.support.ranks import trainer


def fit(swarm, *callbacks, folder="logs", steps=6, data=True, ckpt_path=None, **options):
    options.setdefault("logger", TensorBoardLogger(folder, name="", version=""))
    fitter = trainer(max_steps=steps, callbacks=list(callbacks), **options)
    fitter.fit(swarm, *((loader(shuffle=True), val_loader()) if data else ()), ckpt_path=ckpt_path)
    return fitter


class Events:
    def __init__(self, folder="logs"):
        self.raw = EventAccumulator(folder, dict.fromkeys(("scalars", "tensors", "images", "histograms"), 0)).Reload()
        tags = self.raw.Tags()
        self.scalars = {tag: [(each.step, each.value) for each in self.raw.Scalars(tag)] for tag in tags["scalars"]}
        self.images = {tag: self.raw.Images(tag) for tag in tags["images"]}
        self.histograms = {
            tag: [each.histogram_value for each in self.raw.Histograms(tag)] for tag in tags["histograms"]
        }
        self.texts = {
            tag: [(each.step, each.tensor_proto.string_val[0].decode()) for each in self.raw.Tensors(tag)]
            for tag in tags["tensors"]
            if not tag.startswith("custom_scalars")
        }

    def steps(self, name, species="model"):
        return [step for step, _ in self.scalars[f"species_{species}/{name}"]]

    def values(self, name, species="model"):
        return [value for _, value in self.scalars[f"species_{species}/{name}"]]


class Rendered(HTMLParser):
    """The rows and the kinds of elements that TensorBoard's own renderer makes of a text."""

    def __init__(self, text):
        super().__init__()
        self.rows, self.elements, self._in_cell = [], set(), False
        self.feed(markdown_to_safe_html(text))

    def handle_starttag(self, tag, attrs):
        self.elements.add(tag)
        self._in_cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        if self._in_cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, data):
        if self._in_cell:
            self.rows[-1][-1] += data
