"""The 1-bit algorithms, simulated plainly: every rank in one process, in numpy float64."""

import numpy as np


def one_bit(values, live):
    return live * np.where(values >= 0, 1, -1) * np.linalg.norm(values) / np.sqrt(live.sum() or 1)


class Link:
    """The two-phase average, with both errors."""

    def __init__(self, ranks, count):
        self.worker, self.server = np.zeros((ranks, count)), np.zeros(count)
        self.chunk = 8 * int(np.ceil(count / ranks / 8))

    def average(self, rows, live=None):
        live = np.ones(len(self.server)) if live is None else live
        self.worker += rows
        sent = np.array([one_bit(row, live) for row in self.worker])
        self.worker -= sent
        self.server += sent.mean(0)
        chunks = np.split(np.arange(len(live)), self.chunk * np.arange(1, len(rows)))
        result = np.concatenate([one_bit(self.server[at], live[at]) for at in chunks])
        self.server -= result
        return result


class Simulation:
    """Flat weights, one row for each rank. `step` takes a row of gradients for each."""

    def __init__(self, weights, sizes, ranks, **settings):
        vars(self).update(settings)
        self.x = np.tile(weights, (ranks, 1))
        self.m, self.v = np.zeros_like(self.x), np.zeros_like(weights)
        self.layers = np.split(np.arange(len(weights)), np.cumsum(sizes)[:-1])
        self.link = Link(*self.x.shape)
        self.t = self.refreshes = 0
        self.b1, self.b2 = self.betas

    def denominator(self):
        return np.sqrt(self.v / (1 - self.b2**self.refreshes)) + self.eps

    def exact(self, grads):
        g = grads.mean(0)
        self.m = self.b1 * self.m + (1 - self.b1) * g
        self.v = self.b2 * self.v + (1 - self.b2) * g**2
        self.refreshes += 1

    def bounded(self, grads):
        limit = self.denominator() / np.sqrt(1 - self.b2)
        return np.clip(grads, -limit, limit)

    def compressed(self, rows):
        mean = self.link.average(rows / self.denominator(), self.v > 0) * self.denominator()
        return np.tile(mean, (len(rows), 1))

    def own_momentum(self, grads):
        return self.b1 * self.m + (1 - self.b1) * self.bounded(grads)

    def direction(self):
        return self.m / (1 - self.b1**self.t) / self.denominator()


class OneBitAdam(Simulation):
    def step(self, grads, lr):
        self.t += 1
        if self.t <= self.freeze_step:
            self.exact(grads)
        else:
            self.m = self.compressed(self.own_momentum(grads))
        self.x = self.x - lr * (self.direction() + self.weight_decay * self.x)


class OneBitLamb(Simulation):
    def step(self, grads, lr):
        self.t += 1
        if self.t == 1:
            self.ratios, self.factors = np.zeros(len(self.layers)), np.ones(len(self.layers))
        if self.t <= self.freeze_step:
            self.exact(grads)
            self.fresh = self.denominator() ** 2 * (1 - self.b2**self.t)
        else:
            before, self.m = self.m[0], self.compressed(self.own_momentum(grads))
            implied = (self.m[0] - self.b1 * before) / (1 - self.b1)
            self.fresh = self.b2 * self.fresh + (1 - self.b2) * implied**2
        adam = self.direction()[0]
        update = adam + self.weight_decay * self.x[0]
        for k, at in enumerate(self.layers):
            length = np.linalg.norm(update[at])
            if self.t <= self.freeze_step:
                size = np.linalg.norm(self.x[0, at])
                ratio = np.clip(size / length, self.min_coeff, self.max_coeff) if size else 1
                self.ratios[k] = 0.9 * self.ratios[k] + 0.1 * ratio
            else:
                fresh = np.sqrt(self.fresh / (1 - self.b2**self.t))
                drift = (self.denominator() / fresh)[at][self.v[at] > 0].max()
                share = min(1, np.linalg.norm(adam[at]) / length)
                factor = np.clip(drift * share + 1 - share, self.factor_min, 4)
                self.factors[k] = np.clip(factor, 0.9 * self.factors[k], 1.1 * self.factors[k])
                ratio = self.ratios[k] / (1 - 0.9**self.freeze_step) * self.factors[k]
            self.x[:, at] -= lr * ratio * update[at]


class ZeroOneAdam(Simulation):
    """Told the steps at which to refresh and to synchronise, rather than working them out."""

    def step(self, grads, lr):
        self.t += 1
        if self.t <= self.var_freeze_step:
            if self.t in self.refresh_at:
                self.exact(grads)
            else:
                self.m = self.b1 * self.m + (1 - self.b1) * self.compressed(self.bounded(grads))
            self.x = self.x - lr * (self.direction() + self.weight_decay * self.x)
            self.shared, self.sent, self.rates = self.x, 0, 0
            if self.t == self.var_freeze_step:
                self.link = Link(*self.x.shape)
            return
        self.m, rate = self.own_momentum(grads), lr / (1 - self.b1**self.t)
        self.shared = self.shared * (1 - lr * self.weight_decay)
        self.sent, self.rates = self.sent + rate * self.m, self.rates + rate
        self.x = self.shared - self.sent / self.denominator()
        if self.t in self.synchronise_at:
            self.m = self.compressed(self.sent / self.rates)
            self.x = self.shared - self.rates * self.m / self.denominator()
            self.shared, self.sent, self.rates = self.x, 0, 0
