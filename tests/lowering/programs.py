"""Writes random attention programs: layouts, pointwise chains, masks, writes in place, and near misses."""

import random

import torch

# `x` is the scores. In their layout, {operand} is a float tensor, {keep} a boolean one, and {distance} is i - j.
POINTWISE = [
    *("x = x * 0.3", "x = x / q.shape[-1] ** 0.5", "x = x * (2 / k.shape[-2])", "x = 1 - x", "x = -x", "x /= 2"),
    *("x = x + {operand}", "x = {operand} + x", "x = x - {operand} * 0.5", "x = x * {operand}", "x += {operand}"),
    *("x = torch.add(x, {operand}, alpha=2)", "x = x / ({operand}.abs() + 1)", "x = torch.maximum(x, {operand})"),
    *("x = 2 * (x / 2).tanh()", "x = x * x.sigmoid()", "x = x.clamp(-1, 1.5)", "x = x.relu() + x.sin()"),
    *("x = torch.where(x > {operand}, x, x / 2)", "x = x - 0.1 * {distance}.abs()", "x = x + ({distance} % 3 == 1)"),
    *("x = x.clone()", "x = x.contiguous()", "x = x.double()", "x = x[..., :]"),
]
MASKS = [
    *("x = x.masked_fill(~{keep}, {fill})", "x.masked_fill_(~{keep}, {fill})", "x = torch.where({keep}, x, {fill})"),
    *("x = x + torch.where({keep}, 0.0, {fill})", "x = x + (1 - {keep}.double()) * -1e30"),
]
CONDITIONS = [
    *("(j <= i)", "(j <= i + k.shape[-2] - q.shape[-2])", "((i - j).abs() < 5)", "(i // 4 == j // 4)", "(j < i - 40)"),
    *(
        "((i + j) % 3 != 0)",
        "(j < lengths)",
        "(torch.ones_like(i - j).tril(2) > 0)",
        "(j >= 2)",
        "((j <= i) | (j < 3))",
    ),
]
# These mix scores, or let them out.
NEAR_MISSES = [
    *("x = x.roll(1, {j})", "x = x - x.mean({i}, keepdim=True)", "x = x.cumsum({j}) / 4", "x = x + x.flip({i})"),
    *(
        "extra.append(x)",
        "extra.append(x.sum({j}))",
        "x.select({j}, 0).zero_()",
        "x = x.detach()",
        "x = x - x.amax({i}, True)",
    ),
]
SOFTMAXES = [
    *("x = x.softmax({j})", "x = F.softmax(x, dim={j})", "x = torch.softmax(x - x.amax({j}, True).detach(), {j})"),
    *(
        "x = (x - x.max({j}, keepdim=True).values).exp(); x = x / x.sum({j}, keepdim=True)",
        "x = x.log_softmax({j}).exp()",
    ),
    "x = torch.cat([x, {sink}.expand_as(x.narrow({j}, 0, 1))], {j}).softmax({j}).narrow({j}, 0, k.shape[-2])",
]
AFTER_SOFTMAX = ["x = F.dropout(x, 0.5, training=False)", "x = x.contiguous()", "x = x.type_as(v)"]
AFTER_OUTPUT = [
    *("x = x.contiguous()", "x.mul_(2)", "x = x[:, :, 1:]", "x = x + 1", "x.mT.mul_(2)", "x[:, 0].zero_()"),
    *("extra.append(x.mT)", "x = x.transpose(1, 2)", "x = x.transpose(1, 2).flatten(2)"),
]


class Program:
    """`source` defines `attention`, and `inputs()` makes its arguments. Axes are b, h, i and j, and d and e."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        pick = self.random.choice
        self.sizes = {"b": pick([1, 2, 4]), "h": pick([1, 2, 4]), "i": pick([4, 19, 35]), "j": pick([4, 19, 35, 35])}
        self.sizes |= {"d": pick([2, 4]), "e": pick([3, 4])}
        self.group = pick([1, 1, 2]) if self.sizes["h"] > 1 else 1
        self.tensors, self.order, self.has_near_miss = {}, "bhij", False
        self.preamble, self.lines = [], []
        self._write()
        body = "".join(f"    {line}\n" for line in (*self.preamble, *self.lines, "return x, *extra"))
        self.source = f"def attention(lengths, {', '.join(f'{name}_' for name in self.tensors)}):\n{body}"

    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional, "inf": float("inf")}
        exec(self.source, scope)
        return scope["attention"]

    def inputs(self):
        torch.manual_seed(self.seed)
        made = [torch.randint(1, self.sizes["j"] + 1, (self.sizes["b"], 1, 1, 1))]
        for shape, order, kind in self.tensors.values():
            stored = torch.randn([shape[dim] for dim in order], dtype=torch.float64)
            tensor = stored.permute([order.index(dim) for dim in range(4)])
            made.append(tensor > -1 if kind == "mask" else tensor.requires_grad_(kind == "leaf"))
        return made

    def _write(self):
        sizes, pick = self.sizes, self.random.choice
        for name, axes in (("q", "bhid"), ("k", "bhjd"), ("v", "bhje")):
            shape = [sizes[axis] // (self.group if axis == "h" and name != "q" else 1) for axis in axes]
            self._add_tensor(name, shape, pick(["leaf", "leaf", "constant"]))
            if name != "q" and self.group > 1:
                repeats = [
                    "repeat_interleave(2, 1)",
                    "repeat(1, 2, 1, 1)",
                    "unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2)",
                ]
                self.preamble.append(f"{name} = {name}.{pick(repeats)}")
        self.preamble += ["i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])", "extra = []"]

        self._first_product()
        for _ in range(self.random.randrange(5)):
            self._step(POINTWISE)
        for _ in range(self.random.randrange(3)):
            self._step(MASKS)
        self._step(SOFTMAXES)
        self._step(AFTER_SOFTMAX)
        if self.order == "bhij" and self._chance(0.7):
            self.lines.append("x = x @ v")
        else:
            self.lines.append(f'x = torch.einsum("{self.order},bhje->bhie", x, v)')
        self._maybe_overwrite()
        self.lines += self.random.sample(AFTER_OUTPUT[:-1], self.random.randrange(3)) + AFTER_OUTPUT[-1:] * pick([0, 1])

    def _first_product(self):
        spelling = self.random.randrange(4)
        if spelling == 0:
            self.order = "".join(self.random.sample("bhij", 4))
            self.lines.append(f'x = torch.einsum("bhid,bhjd->{self.order}", q, k)')
        elif spelling == 1:
            self.lines.append("x = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])")
        else:
            self.order = "bhij" if spelling == 2 else "bhji"
            self.lines.append("x = q @ k.transpose(-1, -2)" if spelling == 2 else "x = torch.matmul(k, q.mT)")

    def _step(self, templates):
        if self._chance(0.15):
            order = "".join(self.random.sample("bhij", 4))
            self.lines.append(f"x = x.permute({[self.order.index(axis) for axis in order]})")
            self.order = order
        if self._chance(0.04):
            self.has_near_miss = True
            self.lines.append(self.random.choice(NEAR_MISSES).format_map(self))
        template = self.random.choice(templates)
        # A sink may vary only along the last leading dimension.
        self.has_near_miss |= "{sink}" in template and self.order.index("h") < self.order.index("b")
        self.lines.append(template.format_map(self))
        self._maybe_overwrite()

    def _maybe_overwrite(self):
        """Writes to an operand that has been used already, or soon will be."""
        if self._chance(0.08):
            name = self.random.choice(list(self.tensors))
            self.lines.append(f"{name}.logical_not_()" if self.tensors[name][2] == "mask" else f"{name}.mul_(0.5)")

    def __getitem__(self, field):
        """What a template's field stands for."""
        if field in ("i", "j"):
            return self.order.index(field) - self.random.choice([0, 4])
        if field == "fill":
            return self.random.choice(["-inf", "-inf", "-1e30", "-30.0"])
        if field == "keep":
            conditions = self.random.sample([*CONDITIONS, "tensor", "tensor", "tensor"], self.random.choice([1, 2]))
            text = " & ".join(self._operand("mask") if each == "tensor" else each for each in conditions)
            text = f"(({text}) | (j == 0))" if self._chance(0.5) else f"({text})"
        elif field == "distance":
            text = "(i - j)"
        else:
            text = self._operand(self.random.choice(["leaf", "constant"]), "h" if field == "sink" else "bhij")
        padded = f"{text}[(None,) * (4 - {text}.ndim)]"
        return text if self.order == "bhij" else f"{padded}.permute({['bhij'.index(axis) for axis in self.order]})"

    def _operand(self, kind, axes="bhij"):
        name = f"t{len(self.tensors)}"
        self._add_tensor(name, [self.sizes[axis] if axis in axes and self._chance(0.6) else 1 for axis in "bhij"], kind)
        return name

    def _add_tensor(self, name, shape, kind):
        self.tensors[name] = shape, self.random.sample(range(4), 4) if self._chance(0.3) else [0, 1, 2, 3], kind
        self.preamble.append(f"{name} = {name}_.clone()")  # a leaf cannot be written to

    def _chance(self, probability):
        return self.random.random() < probability
