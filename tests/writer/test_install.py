"""`install` changes a whole process, so one child plays it through and reports what it saw."""

import json

import pytest

from support.processes import run_code

PROGRAM = """
    import json, logging, sys, types
    import torch.utils.tensorboard as board
    from torch.utils.tensorboard import SummaryWriter

    import trainhealth
    from trainhealth import SummaryWriter as Ours, Watchdog

    seen, warnings, original = {}, [], SummaryWriter
    logging.getLogger("trainhealth").addFilter(lambda line: warnings.append(line.getMessage()))
    seen["importing patches"] = board.SummaryWriter is Ours or len(sys.meta_path) != FINDERS

    library = sys.modules["library"] = types.ModuleType("library")
    exec("from torch.utils.tensorboard import SummaryWriter as Board", vars(library))
    class Early(SummaryWriter): ...
    class InUse(SummaryWriter): ...
    in_use = InUse("in use")

    try:
        trainhealth.install(strikt=True)
    except TypeError as error:
        seen["wrong option"] = [str(error), board.SummaryWriter is original]

    trainhealth.install(history="*", flush_secs=7, watchdog=lambda: Watchdog(2))
    import tensorboardX
    names = [SummaryWriter, library.Board, board.SummaryWriter, board.writer.SummaryWriter]
    names += [tensorboardX.SummaryWriter, tensorboardX.global_writer.SummaryWriter]
    seen["replaced"] = [kind is Ours for kind in [*names, original]]
    seen["loader"] = type(tensorboardX.__loader__).__name__
    seen["subclasses"] = [issubclass(Early, Ours), issubclass(InUse, Ours), warnings[:]]
    in_use.add_hparams({"lr": 1}, {"best": 1})
    in_use.close()

    writers = [Early("a"), tensorboardX.SummaryWriter("b", "", None, 10, 9, history="other")]
    seen["options"] = []
    for writer in writers:
        writer.add_scalar("loss", "nan", 0)  # with one watchdog for both, the second would raise
        seen["options"].append([writer.flush_secs, len(writer.history("loss"))])
    try:
        writer.add_scalar("loss", "nan", 1)
    except trainhealth.NonFiniteLossError as error:
        seen["stopped"] = error.step

    from lightning_fabric.loggers import TensorBoardLogger
    trainhealth.install(strict=True, watchdog=lambda: Watchdog(1))
    seen["lightning"] = []
    for value in ("text", float("nan")):
        try:
            TensorBoardLogger("d").log_metrics({"loss": value}, 0)
        except Exception as error:
            seen["lightning"].append([type(error).__name__, error.__context__ is None])

    trainhealth.install()
    seen["again"] = board.SummaryWriter("c").flush_secs
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    finders = "    import sys, torch.utils.tensorboard; FINDERS = len(sys.meta_path)"
    return json.loads(run_code(finders + PROGRAM, cwd=tmp_path_factory.mktemp("install")).stdout)


def test_importing_trainhealth_patches_nothing(seen):
    assert seen["importing patches"] is False


def test_a_wrong_option_is_refused_before_anything_changes(seen):
    message, is_unchanged = seen["wrong option"]
    assert "strikt" in message
    assert is_unchanged


def test_names_imported_before_and_after_are_replaced_but_not_a_kept_original(seen):
    assert seen["replaced"] == [True] * 6 + [False]
    assert seen["loader"] == "SourceFileLoader"


def test_an_earlier_subclass_is_ours_unless_it_has_instances(seen):
    early, in_use, (warning,) = seen["subclasses"]
    assert (early, in_use) == (True, False)
    assert warning.startswith("InUse remains the original writer")


def test_options_are_defaults_that_a_callers_arguments_override(seen):
    assert seen["options"] == [[7, 1], [9, 0]]
    assert seen["again"] == 120


def test_each_writer_gets_a_watchdog_of_its_own(seen):
    assert seen["stopped"] == 1


def test_lightnings_logger_passes_on_a_stop_and_still_wraps_other_errors(seen):
    assert seen["lightning"] == [["ValueError", False], ["NonFiniteLossError", True]]


def test_a_missing_module_is_still_an_import_error_beside_an_old_style_finder():
    program = """
        import sys
        from trainhealth._imports import after_imports

        class OldFinder:  # such as that of six before 1.16, which many packages bundle
            def find_module(self, name, path=None):
                return None

        sys.meta_path.append(OldFinder())
        after_imports(["not_installed"], lambda: None)
        try:
            import not_installed
        except Exception as error:
            print(type(error).__name__)
    """
    assert run_code(program).stdout == "ModuleNotFoundError\n"
