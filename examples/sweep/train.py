"""An ordinary training script, which knows nothing of gpusched. It fits a line to noisy points.

gpusched sweep --trials 20 -p 'lr=loguniform(1e-4,1e-1)' -p 'momentum=choice(0,0.5,0.9)' \
    --metric val_loss --direction minimize -- python train.py --lr {lr} --momentum {momentum}

gpusched sweep --space sweep.yaml
"""

import argparse
import random

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--momentum", type=float, default=0.0)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

rng = random.Random(0)
points = [(x := rng.uniform(-1, 1), 3 * x + rng.gauss(0, 0.1)) for _ in range(300)]
training, validation = points[:200], points[200:]

slope = velocity = 0.0
for epoch in range(args.epochs):
    for x, y in training:
        velocity = args.momentum * velocity + 2 * (slope * x - y) * x
        slope -= args.lr * velocity
    loss = sum((slope * x - y) ** 2 for x, y in validation) / len(validation)
    print(f"epoch {epoch}: val_loss={loss:.6f}")
