"""Console output, in the shapes that frameworks and people print."""

import gzip
import io
import random
import sys

import pytest
from tqdm import tqdm

from support.cli import DEAD, FALLING, NAN, cli, gist, only_run, saved, series_in, verdicts

#: Each is printed for the steps 1 to 26, with the tag that its loss gets.
SHAPES = {
    "iter {s}: loss {v}, time 51.20ms, mfu 1.00%": "loss",
    "step {s:4}/900 | loss {v} (+0.20z)| norm 0.8000 (-1.10z)| lr 6.43e-05": "loss",
    "step:{s}/1000 train_loss:{v} train_time:2628ms step_avg:nanms": "train_loss",
    "iteration {s}/ 99 | lm loss: {v} | loss scale: 64.0 | num of nan iterations: 0 |": "lm loss",
    "[08/30 16:14:20] d2.utils.events INFO:  eta: 0:39:13 iter: {s}  total_loss: {v}": "total_loss",
    "train_inner | epoch 001:  7 / 900 loss={v}, gnorm=1.1, num_updates={s}": "loss",
    "Epoch 1, batch {s}, loss[loss={v}, over 900.00 frames. ], batch size: 9": "loss",
    "Train: 3 [{s:4}/1251 (  4%)]  Loss: {v} (4.30)  LR: 1.000e-03": "Loss",
    "Epoch [75/100]; Iter [{s}/565]; loss {v}; LR 1.5e-05": "loss",
    "Epoch 46: 10%|##3  | {s}/126 [00:05<00:00, 21.71it/s, loss={v}]": "loss",
    "Epoch {s}/30\n5/5 - 1s - loss: {v} - val_loss: 0.70": "loss",
    "Epoch {s}/30\n1/1 [======] - 1s 2ms/step - loss: {v}": "loss",
    "step {s}: train loss {v}, val loss 0.1879": "train loss",
    "step {s}\nloss:  tensor({v}, device='cuda:0', grad_fn=<NllLossBackward0>)": "loss",
    " 5%|#   | {s}/500 [00:10<36:34, 10.13s/it]{{'loss': '{v}', 'epoch': '0.{s:02}'}}": "loss",
    "07:51:35 {s}: {v} -5.014 0.0001LR": "(values)",
    "I0508 12:40:15.422210  2763 solver.cpp:65] Iteration {s}, loss = {v}": "loss",
    "2024-08-19 13:28:48,101 - INFO - \x1b[31mstep: {s}  \x1b[32mloss: {v}\x1b[0m": "loss",
    "[3/25][{s}] Loss_D: {v} D(x): 0.2": "Loss_D",
    "1|{s}|Loss: {v}:  26%|##   | 7/101 [06:45<17:27, 13.96s/it]": "Loss",
    "step_{s}: Step: 545ms | Loss: 158ms | Loss: {v}": "Loss",
    "[3, {s:5}] loss: {v}": "loss",
    "step {s}: loss {v}": "loss",
    "step {s} loss {v}step {s} loss {v}": "loss",
    "step {s} | Acc: 91.3% | Loss: {v} | LR: 0.01": "Loss",
    "91% | [{s}/900] | acc 97/100 | loss → {v}": "loss",
    "iter_num {s} ended with a loss of {v}": "loss",
    "('step', {s}, 'loss', {v})": "loss",
    "训练次数: {s}, Loss: {v}": "Loss",
    "| total_timesteps | {s} |\n| n_updates | 1 |\n| loss | {v} |": "loss",
    " [==>....]  Tot: 2s13ms | Loss: {v} | Acc: 31.2% (40/128)\b\b\b {s}/391 ": "Loss",
    "Epoch  box_loss  Size\n1/9  {v}  640: 8% ━━━─── {s}/99 3.1it/s 1.2s<3.1s": "box_loss",
    "Train Epoch: {s} [0/60000 (0%)]\tLoss: {v}": "Loss",
    "| end of epoch {s} | time: 9.1s | loss {v} | ppl 9.5": "loss",
    "loss: {v}  [{s:5}/60000]": "loss",
    "Train loss {s} {v} Grad Norm 0.5": "Train loss",
    "[{s}/900 (Shard 2/9)] E001 loss(train): {v}/0.5": "loss(train)",
    "(epoch: 1, iters: {s}, time: 0.1) G_GAN: {v} D_fake: 0.5": "G_GAN (loss)",
    "step {s} loss {v} lr (0.1, 0.1, 0.1)": "loss",
    "Average loss at step {s}: {v}": "Average loss",
    "Cost after iteration {s}: {v}": "Cost (loss)",
    " {s}: 5.1, {v} avg loss, 0.001000 rate, 80256 images": "avg loss",
    "(trainer:737) INFO: 1epoch:train:0-{s}batch: iter_time=6.8e-04, loss={v}": "loss",
    "|    total_timesteps | {s} |\n|    n_updates_per_s | 4 |\n|    loss | {v} |": "loss",
    "  Epoch  GPU_mem  box_loss  Size\n"
    "  {s}/55  9.02G  {v}  640: 100%|##| 95/95 [11:33<00:00,  1.3it/s]\n"
    "  Class  Images  mAP50: 100%|##| 6/6 [00:37<00:00,  1.74it/s]\n  all  1049  0.35": "box_loss",
}  # fmt: skip
BEFORE = """\
Namespace(batch_size=8, epoch=100, loss_weight=0.5, start_step=7, loss_a=0.123)
  loss_scale_window ......... 1000
aux_loss_coef: 0.0123
+------------+-------+
| Setting    | Value |
+------------+-------+
| save_every | 2000  |
def train(step):
    \"""Stops if the loss is NaN.\"""
    val_loss = 0.0
    loss = 0.125 * total
    # step 100: loss 3.28
    print(f"step:{step} train_loss:{loss:.4f}")
best_loss = float('inf')
Loading shards: 100%|##########| 54/54 [00:00<00:00, 71.18it/s]
/lib/torch/cuda.py:141: UserWarning: version 11.7.1 is too old
"""
AFTER = """\
WARNING:root:NaN or Inf found in input tensor.
Epoch 1: val_loss did not improve from 0.70000
Traceback (most recent call last):
  File "train.py", line 208, in <module>
    loss = 2.5 * criterion(output)
slurmstepd: error: *** JOB 4711 CANCELLED AT 2024-08-19T13:28:48 ***
"""


def printed(shape, values=DEAD):
    return "".join(shape.format(s=s, v=f"{v:.4f}") + "\n" for s, v in enumerate(values, 1))


LOG = printed(next(iter(SHAPES)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("around", [("", ""), (BEFORE, AFTER)], ids=["alone", "among others"])
def test_every_shape_gives_the_same_run(tmp_path, shape, around):
    run = only_run(saved(tmp_path, "job.out", printed(shape).join(around)))
    assert gist(run) == ("dead", 20, [(21, 6)])
    worst, *others = run["watched"]
    assert (worst["tag"], worst["last_finite_value"]) == (SHAPES[shape], 1.8125)
    assert {it["tag"] for it in others} <= {"val_loss", "val loss", "loss scale"}
    assert any("Read 26 values of" in note for note in run["notes"])


def test_an_epoch_over_a_batch_is_no_fraction(tmp_path):
    run = only_run(saved(tmp_path, "log", printed("TRAIN Batch 3/{s}00 loss {v}")))
    assert (run["verdict"], run["last_healthy_step"]) == ("dead", 2000)


def test_a_name_that_may_not_be_a_loss_is_not_called_healthy(tmp_path):
    run = only_run(saved(tmp_path, "log", printed("iter {s} G_GAN: {v}", FALLING)))
    assert run["verdict"] == "unwatched"


def test_all_series_are_kept(tmp_path):
    shape = "step {s} | learning rate: 1.4E-04 | loss: {v} | grad norm: 1.5 | reward -2.5"
    found = series_in(saved(tmp_path, "log", printed(shape)))
    assert {tag: points[0] for tag, points in found.items()} == {
        "learning rate": (1, 1.4e-4),
        "loss": (1, 3),
        "grad norm": (1, 1.5),
        "reward": (1, -2.5),
    }


def test_a_real_progress_bar_counts_once_a_step_across_epochs(tmp_path):
    screen, losses = io.StringIO(), iter(FALLING)
    for epoch in range(3):
        with tqdm(total=10, desc=f"Epoch {epoch}", file=screen, mininterval=0) as bar:
            for _ in range(10):
                bar.update()
                bar.set_postfix(loss=f"{next(losses):.4f}")
        for _ in tqdm(range(4), file=screen, mininterval=0, postfix={"loss": 9.5}):
            pass
    points = series_in(saved(tmp_path, "log", screen.getvalue()))["loss"]
    assert points == [(step, round(loss, 4)) for step, loss in enumerate(FALLING[:30], 1)]


def test_an_evaluation_loop_and_an_epochs_sum_are_not_the_training_loss(tmp_path):
    epoch = (
        "Epoch: [{e}][0/20] Loss 2.125\nEpoch: [{e}][10/20] Loss 2.125\n"
        "Test: [0/5] Loss 7.125\nTest: [4/5] Loss 8.125\nEpoch {e} Loss 42.5\n"
    )
    found = series_in(saved(tmp_path, "log", epoch.format(e=0) + epoch.format(e=1)))
    assert found == {
        "Loss": [(0, 2.125), (10, 2.125), (20, 2.125), (30, 2.125)],
        "test/Loss": [(10, 8.125), (30, 8.125)],
        "Loss #2": [(10, 42.5), (30, 42.5)],
    }


@pytest.mark.parametrize("prefix", ["", "[rank{}]: ", "{}: ", "[default{}]:"])
def test_a_step_counts_once_however_many_ranks_print_it(tmp_path, prefix):
    def log(bad_steps):
        lines = (
            f"{prefix.format(rank)}step {s} loss {NAN if rank == 2 and s in bad_steps else x}\n"
            for s, x in enumerate(FALLING)
            for rank in range(8)
        )
        return saved(tmp_path, "log", "".join(lines))

    assert gist(only_run(log([50]))) == ("healthy", 99, [(50, 1)])
    assert gist(only_run(log(range(50, 100)))) == ("dead", 49, [(50, 50)])


def test_an_evaluation_that_a_bar_goes_on_showing_counts_once(tmp_path):
    text = "".join(
        f"Epoch {e}: 50%|# | {s}/4 [00:05<00:00, 2.7it/s, loss=1.{s}, val_loss={x}]\r"
        for e, x in enumerate([0.75, NAN, NAN])
        for s in range(1, 5)
    )
    assert [step for step, _ in series_in(saved(tmp_path, "log", text))["val_loss"]] == [1, 5, 9]


@pytest.mark.parametrize("bar", ["", " 5%|# | {}/99 [00:10<36:34, 10.13s/it]\n"])
def test_all_series_have_the_steps_of_the_loss(tmp_path, bar):
    lines = [f"{bar.format(s + 1)}{{'loss': 1.{s}5, 'epoch': {s / 4}}}\n" for s in range(9)]
    for s in (4, 8):
        lines[s] += f"{bar.format(7)}{{'eval_loss': nan, 'epoch': {s / 4}}}\n"
    found = series_in(saved(tmp_path, "log", "".join(lines)))
    assert [step for step, _ in found["eval_loss"]] == [found["loss"][s][0] for s in (4, 8)]


@pytest.mark.parametrize(
    "frame",
    [
        "{s:3}/900 [=>............] - ETA: 38s - loss: {v} - accuracy: 0.6250",
        "Epoch 1:  3%|#   | {s}/900 [00:30<19:29,  5.04batch/s, loss={v}, lr=[0.1]]",
        " 3%|#   | {s}/900 [00:30<19:29,  5.04s/it]   {{'loss': {v}}}",
    ],
)
def test_a_bar_that_lost_its_carriage_returns_is_read_to_its_end(tmp_path, frame):
    text = printed(frame, [1.125, 1.25] * 400 + [NAN] * 6).replace("\n", "")
    assert gist(only_run(saved(tmp_path, "log", text))) == ("dead", 800, [(801, 6)])


def test_a_nan_that_a_bar_shows_before_the_first_loss_is_none(tmp_path):
    frame = "Epoch 0: 1%|# | {s}/100 [00:05<00:00, 2.7it/s, loss={v}]"
    text = printed(frame, [NAN]) + printed(frame, FALLING)
    assert gist(only_run(saved(tmp_path, "log", text))) == ("healthy", 100, [])


@pytest.mark.parametrize(
    ("step", "end"),
    [
        ("batch {s} loss {v}", "Epoch {e} is done"),
        ("epoch {e} batch {s} loss {v}", "Validating...\nepoch {e} batch 2 loss 9.125"),
        ("epoch {e} step {s} loss {v} (train)", "epoch {e} step 10 loss 9.125 (valid)"),
        ("epoch {e} step {s} loss {v}", "epoch {e} step 10 loss 9.125, mode: val"),
        ("epoch {e}: {s} / 10 loss={v}, num_updates={n}", "epoch {e} loss 9.125 num_updates {n}"),
        ("epoch {e} [{s}/10] loss {v}", "epoch {e} [1/3] loss 9.125\nepoch {e} [2/3] loss 8.125"),
        ("Iteration {n}\nTrain net output #0: loss = {v}", "Test net output #1: loss = 9.125"),
        ("epoch {e} step {s} loss {v}", "Validation loss decreased (inf --> 9.125)"),
    ],
)
def test_what_follows_an_epoch_does_not_disturb_the_training_loss(tmp_path, step, end):
    lines = []
    for n, v in enumerate(FALLING[:40], 1):
        e, s = divmod(n + 9, 10)
        lines += [it.format(e=e, s=s + 1, n=n, v=v) for it in [step, end][: 1 + (s == 9)]]
    found = series_in(saved(tmp_path, "log", "\n".join(lines)))
    assert found.pop("loss") == list(enumerate(FALLING[:40], 1))
    assert all(at % 10 == 0 and x < 10 for points in found.values() for at, x in points)


def test_a_heading_tells_the_evaluation_from_the_training(tmp_path):
    epoch = "Epoch {s}\nTrain performance\nLoss is: {v}\nValidate performance\nLoss is: 9.125"
    found = series_in(saved(tmp_path, "log", printed(epoch, FALLING[:9])))
    assert [x for _, x in found["Loss"]] == [round(x, 4) for x in FALLING[:9]]
    assert found["validate/Loss"] == [(epoch, 9.125) for epoch in range(1, 10)]


def test_a_loss_that_is_nan_from_the_start_and_named_after_its_value(tmp_path):
    text = printed("class_loss = 0.{s}25\n {s}: {v}, {v} avg loss, 0.001 rate", [NAN] * 9)
    assert only_run(saved(tmp_path, "log", text))["verdict"] == "dead"


def test_a_message_about_a_nan_loss_counts(tmp_path):
    text = printed("step {s} loss: {v}", FALLING) + "Loss is nan, stopping training\n"
    assert only_run(saved(tmp_path, "log", text))["verdict"] != "healthy"


def test_a_message_about_a_nan_that_was_printed_adds_none(tmp_path):
    text = printed("step {s} loss: {v}", FALLING[:50] + [NAN] * 3 + FALLING[53:])
    text = text.replace("nan\n", "nan\nLoss is nan, skipping\n")
    assert gist(only_run(saved(tmp_path, "log", text))) == ("healthy", 100, [(51, 3)])


def test_the_trainers_hidden_nan_is_found(tmp_path):
    rows = [(2.5, 1.5), (2.4, 1.4), *[(0.0, NAN)] * 5]
    logs = ({"loss": x, "grad_norm": g, "epoch": i / 100} for i, (x, g) in enumerate(rows))
    text = "".join(f"{log}\n" for log in logs)
    run = only_run(saved(tmp_path, "log", text))
    assert (run["verdict"], run["watched"][0]["hidden_nan_step"]) == ("dead", 2)


def test_a_job_that_is_run_again_is_another_run_and_one_that_resumes_is_not(tmp_path):
    again = printed("iter {s}: loss {v}", FALLING)
    assert verdicts(saved(tmp_path, "log", LOG + again)) == {"": "dead", "pass 2": "healthy"}
    resumed = again[again.index("iter 15") :]
    assert verdicts(saved(tmp_path, "log", LOG + resumed)) == {"": "healthy"}


@pytest.mark.parametrize(
    "shape",
    [
        "{{'loss': {v}, 'epoch': {exact}}}\n",
        " 5%|#   | {n}/99 [00:10<36:34, 10.13s/it]\r{{'loss': {v}, 'epoch': {exact}}}\n",
        "Epoch {e} - batch loss: {v}\n",
        "Epoch {e}: 5%|#   | {s}/6 [00:10<36:34, 10.13s/it, loss={v}]",
    ],
)
def test_a_job_whose_epochs_begin_again_is_another_run(tmp_path, shape):
    def job(losses):
        return "".join(
            shape.format(v=v, n=n + 1, e=n // 6, s=n % 6 + 1, exact=(n + 1) / 200)
            for n, v in enumerate(losses)
        )

    path = saved(tmp_path, "log", job(FALLING) + job(DEAD) + job(FALLING))
    assert verdicts(path) == {"": "healthy", "pass 2": "dead", "pass 3": "healthy"}


@pytest.mark.parametrize("count", ["step", "epoch"])
@pytest.mark.parametrize("best", [1, 12])
def test_a_remark_about_an_earlier_step_is_no_resume(tmp_path, count, best):
    text = printed(count + " {s}, loss {v}") + f"Restored the model of {count} {best}, loss 2.125\n"
    assert gist(only_run(saved(tmp_path, "log", text))) == ("dead", 20, [(21, 6)])


def test_a_cut_last_line_is_no_resume(tmp_path):
    run = only_run(saved(tmp_path, "log", printed("loss {v} at step {s}") + "loss nan at step 2"))
    assert gist(run) == ("dead", 20, [(21, 6)])


@pytest.mark.parametrize("text", [BEFORE, BEFORE * 8, AFTER, "lr,0.1\n" + BEFORE])
def test_settings_and_source_are_no_series(tmp_path, text):
    assert cli("report", saved(tmp_path, "log", text)).status == 2


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_any_encoding_and_line_end(tmp_path, encoding):
    path = saved(tmp_path, "log", ("é\n" + LOG).replace("\n", "\r\n"), encoding)
    assert gist(only_run(path)) == ("dead", 20, [(21, 6)])


def test_gzip_is_read_as_far_as_it_goes(tmp_path):
    path, data = tmp_path / "job.out.gz", gzip.compress(LOG.encode())
    path.write_bytes(data)
    assert gist(only_run(tmp_path)) == ("dead", 20, [(21, 6)])
    path.write_bytes(data[:-6])
    run = only_run(path)
    assert (run["verdict"], run["notes"][-1]) == ("dead", "The compressed file is cut off.")
    path.write_bytes(data[:-8] + bytes(8))
    assert "compressed data is damaged" in cli("report", path).err


@pytest.mark.parametrize("data", [LOG.encode(), gzip.compress(LOG.encode())], ids=["text", "gzip"])
def test_standard_input(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    run = only_run("-")
    assert (run["name"], run["verdict"]) == ("standard input", "dead")


def test_a_loss_among_many_warnings_is_found_in_a_directory(tmp_path):
    warnings = "A warning that every rank gives, and gives again at each of its steps.\n" * 4000
    saved(tmp_path, "slurm-1.out", warnings + LOG + warnings * 2)
    assert only_run(tmp_path)["verdict"] == "dead"


def test_no_mix_of_lines_gives_a_traceback(tmp_path):
    chance = random.Random(0)
    lines = [*(printed(it, [1.5, NAN]) for it in SHAPES), BEFORE, AFTER]
    pieces = [*"0123456789/[]:,.|\r\t-e", "nan", "1e999", "9" * 400, "epoch ", "loss ", "-1"]
    for _ in range(80):
        text = list("".join(chance.choices(lines, k=6)))
        for _ in range(25):
            text[chance.randrange(len(text))] = chance.choice(pieces)
        done = cli("report", saved(tmp_path, "log", "".join(text)))
        assert "Traceback" not in done.err, "".join(text)


def test_steps_in_thousands_lose_no_value(tmp_path):
    steps = [f"{step / 1000:.0f}K" if step >= 1000 else step for step in range(200, 5400, 200)]
    lines = (f"step:{step} loss:{loss:.4f}\n" for step, loss in zip(steps, DEAD, strict=True))
    path = saved(tmp_path, "log", "".join(lines))
    points = series_in(path)["loss"]
    assert [step for step, _ in points][3:9] == [800, 1000, 1001, 1002, 2000, 2001]
    assert (len(points), only_run(path)["verdict"]) == (26, "dead")


@pytest.mark.parametrize(
    "shape",
    [
        "iter {s} loss: {v}dB",
        "iter {s} loss={v}Hartree lr=0.1",
        "iter {s} time:nanms loss:{v} bits",
    ],
)
def test_nan_may_have_a_unit(tmp_path, shape):
    assert gist(only_run(saved(tmp_path, "log", printed(shape)))) == ("dead", 20, [(21, 6)])


@pytest.mark.parametrize(
    ("full", "blank"),
    [
        ("iter {s} | lm loss: {v} | loss scale: 1.0 |", "iter {s} | loss scale: 1.0 |"),
        ("step {s}, loss: {v}, lr: 0.01", "step {s}, loss: , lr: 0.01"),
        ("Epoch {s} loss=tensor({v})", "Epoch {s} loss=None"),
    ],
)
@pytest.mark.parametrize(
    ("has_loss", "expected"),
    [(lambda s: s <= 20, ("dead", 20, [(21, 6)])), (lambda s: s % 9 == 1, ("healthy", 19, []))],
    ids=["to the end", "as a rule"],
)
def test_a_loss_that_turns_blank_is_nan(tmp_path, full, blank, has_loss, expected):
    lines = [(full if has_loss(s) else blank).format(s=s, v=FALLING[s]) for s in range(1, 27)]
    assert gist(only_run(saved(tmp_path, "log", "\n".join(lines) + "\n"))) == expected
