"""Random combinations of models, hooks, callbacks, searches and loaders, each compared with plain Lightning."""
