from lightning_particles.trace import program


def skip_inductor(monkeypatch):
    """The programs of `execution="compiled"` run as they were recorded, which saves tracing and compiling each."""
    monkeypatch.setattr(program, "compiled", lambda graph, cuda: graph)
    monkeypatch.setattr(program.tracing, "traced", lambda function, inputs: function)
    monkeypatch.setattr(program, "_PROGRAMS", type(program._PROGRAMS)())
