"""Output in the formats of real tools, and what `--metric` must make of it.

Each row has the metric, the output and the outcome: the value; a list, for the whole curve;
REFUSED, where the trial fails and the line is quoted; or ABSENT.
"""

from math import inf, nan

REFUSED, ABSENT = "refused", "absent"


def keras(*accuracies):
    bar = "\x1b[1m{}/3\x1b[0m \x1b[32m━━━━━━\x1b[0m \x1b[1m0s\x1b[0m 58ms/step - accuracy: 0.3750"
    epoch = f"Epoch 1/5\n\r{bar.format(1)}" + "\b" * 70 + f"\r{bar.format(3)} - val_accuracy: "
    return "\n".join(f"{epoch}{accuracy:.4f} - val_loss: 0.7414" for accuracy in accuracies)


def tqdm(label, percent, postfix=""):
    return f"\r{label}: {percent:3}%|█████     | 1/2 [00:00<00:00, 42.57it/s{postfix}]"


def lightning(*accuracies):
    """The bar carries each value through the next epoch, and validation draws below it."""
    output, shown = "", ""
    for epoch, accuracy in enumerate(accuracies):
        output += "".join(tqdm(f"Epoch {epoch}", percent, shown) for percent in (0, 50, 100))
        output += "\n" + tqdm("Validation DataLoader 0", 100) + "\x1b[A\n\r   \x1b[A"
        shown = f", val_acc={accuracy:.3f}"
        output += "".join(tqdm(f"Epoch {epoch}", percent, shown) for percent in (100, 100))
        if epoch + 1 < len(accuracies):
            output += tqdm(f"Epoch {epoch}", 0, shown)
    return output


def columns(*cells):
    return "".join(f"{cell:>11}" for cell in cells)


def yolo(titles, *rows):
    header = columns("Class", "Images", "Instances", *titles.split())
    bars = [tqdm(header, percent) for percent in (0, 100)]
    return "\n".join(["".join(bars), *(columns(*row.split()) for row in rows)])


def yolo_epoch(loss, score):
    header = columns("Epoch", "GPU_mem", "box_loss", "cls_loss", "dfl_loss", "Instances", "Size")
    row = columns("1/3", "3.2G", loss, 1.5, 1.2, 20, 640)
    scores = yolo("Box(P R mAP50 mAP50-95)", f"all 128 929 0.64 0.537 0.605 {score}")
    return f"\n{header}\n{tqdm(row, 50)}{tqdm(row, 100)}\n{scores}\n"


KERAS_2 = "4/4 - 2s - loss: 0.6931 - val_loss: 1.2000e-04 - 2s/epoch - 5ms/step"
EVALUATED = "{'eval_loss': '0.5896', 'eval_samples_per_second': '1.134e+04', 'epoch': '3'}"
TIMM = "Test: [  48/48]  Time: 0.123 (0.456)  Loss:   1.250 ( 0.950)  Acc@1:  62.500 ( 76.100)"
FAIRSEQ = "2024-05-01 10:00:00 | INFO | {} | epoch 001 | loss {} | nll_loss 3.1 | ppl 8.57 | wps 0"
NANOGPT = "step 250: train loss 1.9, val loss 2.0\niter 250: loss 2.4123, time 31.20ms, mfu 3.41%"
SB3 = """---------------------------------
| rollout/           |          |
|    ep_rew_mean     | -1.2e+03 |
| train/             |          |
|    loss            | 4.2      |
|    value_loss      | 55.1     |
---------------------------------"""
XGBOOST = "[0]\ttrain-rmse:0.35041\teval-rmse:0.65386\n[1]\ttrain-rmse:0.24862\teval-rmse:0.75383"
LIGHTGBM = "[3]\ttraining's l2: 0.129617\tvalid_1's l2: 0.415147"

TOOLS = [
    ("val_accuracy", keras(0.5, 0.5, 0.5, 0.7, 0.9), [0.5, 0.5, 0.5, 0.7, 0.9]),
    ("accuracy", keras(0.5, 0.5), [0.375, 0.375]),
    ("loss", keras(0.5), ABSENT),
    ("loss", KERAS_2, 0.6931),
    ("val_loss", KERAS_2, 1.2e-4),
    ("loss", "4/4 [==============================] - 0s 2ms/step - loss: nan - mae: nan", nan),
    ("val_loss", "Epoch 3: val_loss improved from 0.50 to 0.30, saving model to m.keras", ABSENT),
    ("val_loss", "val_loss: 0.4\nEpoch 4: val_loss did not improve from 0.30000", 0.4),
    ("val_acc", lightning(0.5, 0.5, 0.5, 0.7, 0.9), [0.5, 0.5, 0.5, 0.7, 0.9]),
    ("val_acc", lightning(0.5, 0.7, 0.7), [0.5, 0.7, 0.7]),
    ("val_acc", "Epoch 4/4  ━━━━━━━━ 2/2 0:00:00 • 0:00:00 460.44it/s val_acc: 0.900", 0.9),
    ("val_acc", "Epoch 4/4  ━━━━━━━━ 2/2 0:00:00 • 0:00:00 460.44it/s val_acc: 0.…", REFUSED),
    ("test_acc", "┃  Test metric  ┃  DataLoader 0  ┃\n│   test_acc    │      0.25      │", 0.25),
    ("test_acc", "│   test_acc    │      0.25      │      0.75      │", REFUSED),
    ("val_loss", "val_loss=0.4\nRestoring states from ckpt/epoch=1-val_loss=0.30.ckpt", 0.4),
    ("val_loss", "val_loss=0.4\nsaved val_loss=0.30.ckpt", 0.4),
    ("val_loss", "Epoch 2, global step 6: 'val_loss' reached 0.31 (best 0.29), saving", ABSENT),
    ("loss", "".join(tqdm("a", 10 * n, f", loss={v}") for n, v in enumerate("2211")), [2, 1]),
    ("loss", "\n".join(tqdm(f"Epoch {n}", 100, ", loss=0.5") for n in range(3)), [0.5] * 3),
    ("loss", tqdm("a", 100, ", loss=1e+3, lr=1e-5"), 1000),
    ("loss", tqdm("a", 100, ", loss=0.123")[:-3], REFUSED),
    ("loss", tqdm("loss", 45), ABSENT),
    ("loss", tqdm("loss: 0.25", 45), 0.25),
    ("loss", "loss:  45%|####5     | 45/100 [00:01<00:01, 44.0it/s]", ABSENT),
    ("loss", "loss:   0%|          | 0/100 [00:00<?, ?it/s]", ABSENT),
    ("loss", "loss: 45% 45/100 [00:01<00:01, 44.0it/s]", ABSENT),
    ("loss", "loss: 45it [00:01, 44.0it/s]", ABSENT),
    ("eval_loss", EVALUATED, 0.5896),
    ("eval_samples_per_second", EVALUATED, 11340),
    ("eval/loss", EVALUATED, ABSENT),
    ("loss", "{'loss': 0.69, 'learning_rate': 4e-05}\n{'train_loss': 0.8, 'epoch': 3.0}", 0.69),
    ("eval_loss", "***** eval metrics *****\n  eval_loss               =     0.5896", 0.5896),
    ("eval_runtime", "  eval_runtime            = 0:00:12.34", REFUSED),
    ("Acc@1", TIMM, REFUSED),
    ("Loss", TIMM, REFUSED),
    ("Time", "Train: 0 [  50/100 ( 50%)]  Time: 0.512s,  250.00/s  (0.600s,  213.33/s)", 0.512),
    ("Acc@1", " * Acc@1 76.100 (23.900) Acc@5 92.900 (7.100)", REFUSED),
    ("Acc@1", " * Acc@1 76.100 Acc@5 92.900", 76.1),
    (r"Acc@1: .*?\( *(\S+)\)", TIMM, 76.1),
    ("Best metric", "*** Best metric: 76.1 (epoch 12)", 76.1),
    ("mAP50-95", "mAP50-95: 100%|████| 4/4", ABSENT),
    ("mAP50-95", "mAP50-95: 100% ━━━━━━━━━━━━ 4/4 3.2it/s 1.2s", ABSENT),
    ("mAP50-95", yolo("P R mAP50 mAP50-95", "all 128 929 0.64 0.537 0.605 0.446"), 0.446),
    ("mAP50", yolo("P R mAP50 mAP50-95", "all 8 9 1 1 0.6 0.4", "dog 8 2 1 1 0.9 0.8"), [0.6]),
    ("mAP50", yolo("Box(P R mAP50) Mask(P R mAP50)", "all 8 9 1 1 0.6 1 1 0.5"), REFUSED),
    ("mAP50-95", yolo_epoch(1.1, 0.4) + yolo_epoch(0.9, 0.45), [0.4, 0.45]),
    ("box_loss", yolo_epoch(1.1, 0.4) + yolo_epoch(0.9, 0.45), [1.1, 0.9]),
    ("metrics/mAP50(B)", "{'metrics/mAP50(B)': np.float64(0.605), 'fitness': 0.46}", 0.605),
    ("loss", FAIRSEQ.format("valid", 4.2), 4.2),
    ("ppl", FAIRSEQ.format("valid", 4.2), 8.57),
    ("loss", FAIRSEQ.format("valid", 4.2) + "\n" + FAIRSEQ.format("train", 3.9), REFUSED),
    ("loss", "INFO | train_inner | epoch 001:    100 / 1101 loss=8.1, nll_loss=7.9, wps=1", 8.1),
    ("valid_loss", 'INFO | valid | {"epoch": 1, "valid_loss": "4.2", "valid_ppl": "18.4"}', 4.2),
    ("val loss", NANOGPT, 2.0),
    ("train loss", NANOGPT, 1.9),
    ("loss", NANOGPT, 2.4123),
    ("loss", NANOGPT.splitlines()[0], REFUSED),
    ("mfu", NANOGPT, 3.41),
    ("parameters", "number of parameters: 10.65M", REFUSED),
    ("iteration will be", "tokens per iteration will be: 16,384", REFUSED),
    ("ep_rew_mean", SB3, -1200),
    ("loss", SB3 + "\n" + SB3, [4.2, 4.2]),
    ("episode_reward", "Eval num_timesteps=500, episode_reward=-120.50 +/- 3.20", -120.5),
    ("eval-rmse", XGBOOST, [0.65386, 0.75383]),
    ("rmse", XGBOOST, ABSENT),
    ("test-rmse", "[1]\ttrain-rmse:0.25116+0.00288\ttest-rmse:0.26974+0.01632", 0.26974),
    ("valid_1's l2", LIGHTGBM, 0.415147),
    ("l2", LIGHTGBM, REFUSED),
    ("l2", "[2]\tvalid's l2: 0.160461 + 0.00359041", 0.160461),
    ("Accuracy", "Test set: Average loss: 0.0312, Accuracy: 9890/10000 (99%)", REFUSED),
    ("loss", "Test set: Average loss: 0.0312, Accuracy: 9890/10000 (99%)", 0.0312),
    ("loss", "loss: 2.301250  [   64/60000]", 2.30125),
    ("accuracy", "    accuracy                           0.95       100", 0.95),
    ("val_loss", "wandb: val_loss █▃▁\nwandb: val_loss 0.31", 0.31),
]

NUMBERS = [
    *(
        ("x", f"x: {text}", value)
        for text, value in {
            "3e-1": 0.3, "-.5": -0.5, "+2.": 2, "93.5.": 93.5, "1E+3": 1000, "0.3...": 0.3,
            "\u22120.3": -0.3, "\u20130.3": -0.3, "1e\u22123": 0.001, "-inf": -inf, "NaN": nan,
            "1,234.5": 1234.5, "1,234,567": 1234567, "1,234": REFUSED, "93.5%": 93.5,
            "93%|y: 3": 93, "3ms": 3, "3 ms": 3, "0.3 ± 0.1": 0.3, "0.3±0.1": 0.3,
            "0.9 (90.0%)": 0.9, "90.5 (905/1000)": 90.5, "0.3, 12.5 it/s": 0.3, "0.3,y=4": 0.3,
            "0.3 - 2024-05-01 10:00": 0.3, "3, 100 samples": 3, "0.3 / y: 0.4": 0.3,
            "0.3 s: 4": 0.3, "tensor(0.3, device='cuda:0')": 0.3, "tensor([0.3])": 0.3,
            "np.float64(0.3)": 0.3, "Array(0.3, dtype=float32)": 0.3, "[0.3]": 0.3, '"0.3"': 0.3,
            "tf.Tensor(0.3, shape=(), dtype=float32)": 0.3, "tensor(1., grad_fn=<Neg>)": 1,
            "<tf.Tensor: shape=(), dtype=float32, numpy=0.3>": 0.3, "Focal(2.0)": REFUSED,
            "0.5 (+0.02)": 0.5, "0.5 | 12.3s": 0.5, "1, 2: 3": 1, "0.3 k=5": 0.3, "5m": 5,
            "1.2G": 1.2, "0.5x: 0.3": REFUSED, "info": ABSENT, "\n4": ABSENT,
        }.items()
    ),
    *(
        ("x", f"x: 7\nx: {text}", REFUSED)
        for text in [
            "0,35", "12,5%", "1.234,5", "1.234.567", "1,23,456", "1 234", "1\u202f234.5", "1'234",
            "1_000", "1.2k", "1.2 M", "3 million", "4/4", "4 / 5", "00:12", "1h30m", "2024-05-01",
            "0.1-0.3", "0.1 - 0.3", "0.1\u20130.3", "0.1 to 0.3", "1..3", "0.5 -> 0.3", "0.5 → 0.3",
            "0.1~0.3", "0.3 0.4", "0.3, 0.4", "(0.3, 0.4)", "62.5% (76.1%)", "0x1F", "1.5D-3",
            "1.5e", "1.5 x 10^-3", "1.5\xd710⁻³", "2**10", "<0.001", "~3", "- 0.3", "1.#INF",
            "Fraction(1, 3)", "0.3+0.4j", "1m 30s", "3 of 4", "3 out of 4 right", "1.2 K steps", "2bn",
            "1.5 e-3", "0.3 | 0.4", "3/4 right",
        ]
    ),
    *(
        row
        for text in [
            "[0.9, 0.5, 0.3]", "[0.9 0.5]", "tensor([0.9, 0.5])", "[tensor(0.9), tensor(0.5)]",
            "[0.9,\n 0.5]", "[[0.9], [0.5]]", "None", "N/A",
        ]
        for row in [("x", f"{{'x': {text}}}", REFUSED), ("x", f"x: 7\nx: {text}", REFUSED)]
    ),
    ("x", "x: 7\nt.py:9: UserWarning: slow\n  x = 0.5 * a + b", 7),
    ("x", "x: 7\nt.py:9: UserWarning: slow\n  x = 1 - dice(a)", 7),
    *(("x", f"x: 7\nx: {text}", REFUSED) for text in ["diverged", "failed.", "--", "?", "<NA>"]),
    ("x", "x=mse\nx=7\nx=mse, x=5", [7, 5]),
    ("x", "x: 7\nt.py:9: UserWarning: slow\n  x = y\n  f(x=x)", 7),
    ("x", "x: 1 - lr: 3", 1),
    ("x", "x: 900ms\nx: 2s\nx: 3s", REFUSED),
    ("x", "x: 2 seconds\nx: 1 second", [2, 1]),
    ("x", "x: 950ms\nx: 1.2s", REFUSED),
    ("x", "x: 0.9\nx: 91%", REFUSED),
]  # fmt: skip

NAMES = [
    ("Val Acc", "Val Acc: 0.9, Best Val Acc: 0.95", 0.9),
    ("Val Acc", "Val Acc: 0.9\nBest Val Acc: 0.95", [0.9]),
    ("Val Acc", "Best Val Acc: 0.95\nVal Acc: 0.9", [0.9]),
    ("loss", "loss: 0.3  Best:  loss: 0.2", 0.3),
    ("loss", "loss: 0.3 (min loss: 0.2)", 0.3),
    ("loss", "loss: 0.4\n12 min loss: 0.3", [0.4, 0.3]),
    ("Acc", "Best val Acc: 0.95", 0.95),
    ("Acc", "Top-1 Acc: 70.1, Top-5 Acc: 90.2", REFUSED),
    ("Acc", "train Loss: 0.5 Acc: 0.7\nval Loss: 0.6 Acc: 0.8", REFUSED),
    ("loss", "val loss: 0.3, train loss: 0.1", REFUSED),
    ("loss", "val loss: 0.3\ntrain loss: 0.1", REFUSED),
    ("loss", "train loss: 0.2\nval loss: 0.4\ntrain loss: 0.1\nval loss: 0.3", REFUSED),
    ("loss", "val loss: 0.3\ntrain loss: 0.1\ntrain loss: 0.05", REFUSED),
    ("loss", "val loss: 0.3\ntrain loss: 0.1\nloss: 0.2", 0.2),
    ("loss", "val loss 0.3\ntrain loss: 0.1", REFUSED),
    ("loss", "loss 0.3\nbest loss: 0.1", REFUSED),
    ("loss", "loss=0.31234\nResult loss=0.31\nwandb: loss 0.312", 0.31),
    ("loss", "[val] loss=0.3\n[train] loss=0.1", REFUSED),
    ("loss", "train: loss=0.1 | val: loss=0.3", REFUSED),
    ("loss", "loss: 0.3, avg loss: 0.4, aux loss: 0.1", 0.3),
    ("loss", "loss: 0.3\navg loss: 0.4", REFUSED),
    ("loss", "loss: 0.3\naux loss: 0.1", REFUSED),
    ("loss", "INFO loss: 0.5\nepoch2 loss: 0.4\nFinal loss: 0.3", [0.5, 0.4, 0.3]),
    ("loss", "loss = -.5, next; loss=+2.", REFUSED),
    ("loss", "loss=0.4\nBest epoch 3: loss=0.2", REFUSED),
    ("loss", "best_loss=1 loss_ema=2 test/loss=3 --loss=4 loss/val=5 loss (val): 6", ABSENT),
    ("val_loss", "val_loss=0.4\nTraining done, val_loss=0.3", [0.4, 0.3]),
    ("val_loss", '{"val_loss": 1, "best": {"val_loss": 2}}', 1),
    ("val_loss", '{"val_loss": [0.9, 0.5, 0.3]}', REFUSED),
    ("val_loss", '{"val_loss": 1}\n{"val_loss": null}', REFUSED),
    ("val.loss", '{"train": {"loss": 1}, "val": {"loss": 2}}', 2),
    ("loss", '{"mode": "val", "loss": 2}\n{"mode": "train", "loss": 1}', REFUSED),
    ("損失", "損失: 0.3", 0.3),
]

BARE_AND_TABLES = [
    ("loss", "| loss 4.2 |", 4.2),
    ("loss", "| loss | 4.2 |", 4.2),
    ("loss", "| loss | 4.2 | ppl | 18.1 |", 4.2),
    ("loss", "epoch 1 loss 4 acc 0.9\nepoch 2 loss 3 acc 0.9", [4, 3]),
    ("loss", "loss 5\nloss 4\nloss: 0.3", [0.3]),
    ("loss", "loss: 0.3\nloss 5", REFUSED),
    ("loss", "computing the loss 3 times\nloss 1: 0.3", ABSENT),
    ("accuracy", "accuracy (10 classes) follows", ABSENT),
    ("acc", "0.9 acc 0.3 loss", REFUSED),
    ("loss", "epoch loss acc\n1 0.5 0.8\nsaving the model\n2 0.3 0.9", [0.5, 0.3]),
    ("loss", "epoch,loss,acc\n1,0.5,0.8\n2,0.3,0.9", [0.5, 0.3]),
    ("val loss", "| epoch | val loss |\n|---|---|\n| 1 | 0.5 |\n| 2 | 0.3 |", [0.5, 0.3]),
    ("valid_loss", "epoch     train_loss  valid_loss  time\n0         0.9   0.5   00:12", 0.5),
    ("time", "epoch     train_loss  valid_loss  time\n0         0.9   0.5   00:12", REFUSED),
    ("loss", "split  loss\ntrain  0.1\nval    0.3", REFUSED),
    ("loss", "epoch  loss\n1  0.5\n\nlayer  size\n1  512", [0.5]),
    ("loss", "the loss follows\nsoon\n1 2 3", ABSENT),
]

REDRAWN = [
    ("x", "x=1\nx=1\nx=inf", [1, 1, inf]),
    ("x", "x=1\r\nx=1\r\nx=2\r", [1, 1, 2]),
    ("x", "\rx=1\rx=1\rx=2\n\rx=2", [1, 2, 2]),
    ("x", "x: 0.55\b\b\b\b0.25\b\b\b\b0.25", [0.55, 0.25]),
    ("x", "x: 0.55" + "\b \b" * 7 + "x: 0.2", [0.55, 0.2]),
    ("x", "x: 0.5\x1b[2K\x1b[1Gx: 0.3\x1b[3D0.2", [0.5, 0.3, 0.2]),
    ("x", "\x1b[1;32mx\x1b[0m=\x1b[36m0.3\x1b[0m", 0.3),
]

PATTERNS = [
    (r"is ([\d.]+)", "Accuracy is 93.5.", 93.5),
    (r"is ([\d.]+)", "it is 1.5e-1", 0.15),
    (r"is ([\d.]+),", "it is 1.5e-1, good", 0.15),
    (r"is ([\d.]+)", "it is 0.5\nit is -0.3", [0.5, -0.3]),
    (r"is ([\d.]+)", "it is 0.5\nit is nan", nan),
    (r"is ([\d.]+)", "it is 1,234.5", 1234.5),
    (r"is ([\d.]+)", "it is 1.2k", REFUSED),
    (r"is ([\d.]+)", "it is 0,35", REFUSED),
    (r"is ([\d.]+)k", "it is 1.2k", 1.2),
    (r"is (\d+)/", "it is 98/100", 98),
    (r"is (\d+)", "it is 93.5", 93.5),
    (r"is\D+([\d.]+)", "it is \u22120.3", -0.3),
    (r"is.*([\d.]+)", "it is 0.35", 0.35),
    (r"([\d.]+) nats", "1.5e-1 nats", 0.15),
    (r"([\d.]+) nats", "0,35 nats", REFUSED),
    (r"is ([\d.]+)", "it is 900ms\nit is 2s", REFUSED),
    (r"is -([\d.]+)", "it is -0.3", 0.3),
    (r"loss-([\d.]+)", "loss-0.3", 0.3),
    (r"^\d+,(\d+),", "3,125,0.5", 125),
    (r"^\d+,([\d.]+)", "3,0.35,0.9", REFUSED),
    (r"is (\S+)", "it is 1.5e-1\nit is -0.3\nit is 1,234.5", [0.15, -0.3, 1234.5]),
    (r"is (\S+)", "it is 0.5\nit is 0,35", REFUSED),
    (r"is (\S+)", "it is 0,35", REFUSED),
    (r"loss: (\S+)", "val loss: 0.3, train loss: 0.1", REFUSED),
    (r"mAP50-95: ([\d.]+)", "mAP50-95: 100%|████| 4/4", ABSENT),
]

EVERYTHING = [*TOOLS, *NUMBERS, *NAMES, *BARE_AND_TABLES, *REDRAWN, *PATTERNS]
