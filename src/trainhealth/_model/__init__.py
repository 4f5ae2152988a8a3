"""The objects that a run trains, as the packages above see them: modules, optimizers, ranks."""
