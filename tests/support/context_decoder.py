"""A slow decoder of one context-coded record, written from docs/context-coding.md alone."""

import collections
import itertools
import math
import struct

LOGS = [math.floor(2**24 * math.log2(1 + i / 256)) for i in range(257)]
POWERS = [math.floor(2**24 * 2 ** (-i / 256)) for i in range(257)]


def between(table, u):
    here, after = table[u >> 24], table[(u >> 24) + 1]
    part = abs(after - here) * (u % 2**24) >> 16
    return (here << 8) + (part if after > here else -part)


def log(x):
    octave = x.bit_length() - 1
    return (octave << 32) + between(LOGS, (x << (32 - octave)) % 2**32)


def power(x):
    return between(POWERS, x % 2**32) >> (x >> 32)


def clamp(x, least=-15, most=15):
    return max(least, min(most, x))


def soft(x):
    return int(256 * x / (abs(x) + 2))


class Stream:
    def __init__(self, data):
        self.data, self.taken = data + bytes(8), 8
        self.range, self.code = 2**64 - 1, int.from_bytes(self.data[:8])
        self.adaptive = collections.defaultdict(lambda: (32768, 1))

    def take(self, start, width):
        self.code, self.range = self.code - start, width
        if self.range < 2**32:
            self.code = self.code << 32 | int.from_bytes(self.data[self.taken : self.taken + 4])
            self.range, self.taken = self.range << 32, self.taken + 4

    def bit(self, zero):
        bound = (self.range >> 16) * zero
        one = self.code >= bound
        self.take(*((bound, self.range - bound) if one else (0, bound)))
        return int(one)

    def adaptive_bit(self, *key):
        z, n = self.adaptive[key]
        one = self.bit(z)
        z += -(z >> n.bit_length()) if one else (65535 - z) >> n.bit_length()
        self.adaptive[key] = z, min(n + 1, 64)
        return one

    def count(self, name):
        rest = 0
        while rest < 31 and self.adaptive_bit(name, "longer", rest):
            rest += 1
        number = (2 + self.adaptive_bit(name, "second", rest)) << (rest - 1) if rest else 1
        for low in range(0, rest - 1, 16):
            width = self.range >> min(16, rest - 1 - low)
            value = self.code // width
            self.take(value * width, width)
            number |= value << low
        return number

    def length(self):
        return self.taken - 8 + (73 - self.range.bit_length()) // 8


class Signs:
    def __init__(self, by_column):
        self.by_column = by_column
        self.votes, self.sums = collections.Counter(), collections.Counter()
        self.factors, self.slowness, self.seen = [196608, 0, 65536, 32768], 2, 0
        self.agreement, self.row_sum, self.row = 0, 0, []

    def read(self, stream, column):
        near = self.row[-1][1] if self.row and column - self.row[-1][0] <= 4 else 0
        product = soft(self.votes[column]) * soft(int(self.agreement / 2)) >> 8
        inputs = [product, soft(self.sums[column]), soft(self.row_sum), 256 * near]
        pairs = list(zip(inputs, self.factors, strict=True))
        t = clamp(sum(x * (a >> 8) for x, a in pairs) >> 13, -96, 95)
        sure = 2**48 // (2**32 + power((2 * max(t, -1 - t) + 1) << 28))
        zero = sure if t >= 0 else 65536 - sure
        y = 1 - 2 * stream.bit(zero)
        step = (32768 * (y + 1) - zero) >> self.slowness
        self.factors = [a + (step * x >> 8) for x, a in pairs]
        self.seen += 1
        if self.seen % 64 == 0:
            self.slowness = 2 + min((self.seen // 64).bit_length(), 5)
            self.factors = [clamp(a, -(2**20), 2**20) for a in self.factors]
        self.agreement = clamp(self.agreement + y * clamp(self.votes[column], -2, 2))
        self.row_sum = clamp(self.row_sum + y)
        self.row.append((column, y))
        return y

    def end_row(self):
        for column, y in self.row if self.by_column else []:
            self.sums[column] = clamp(self.sums[column] + y)
            self.votes[column] = clamp(self.votes[column] + (-y if self.agreement < 0 else y))
        self.agreement, self.row_sum, self.row = 0, 0, []


def sparse_row(stream, weights, count):
    columns, first = len(weights) - 1, 0
    for left in range(count, 0, -1):
        spread, start = 2**32 - (columns - first), 0
        for column in range(first + 1, columns + 1):
            chance = 2**32
            if column < columns:
                later = power(left * (log(weights[first]) - log(weights[column])))
                chance = spread - (spread * later >> 32) + column - first
            stop = stream.range * chance >> 32
            if stream.code < stop:
                break
            start = stop
        stream.take(start, stop - start)
        first = column
        yield column - 1


def dense_row(stream, history, columns, count):
    fullness, hit = min((columns // (columns - count + 1)).bit_length(), 4), 0
    for column in range(columns):
        if count in (0, columns - column):
            hit = int(count > 0)
        else:
            hit = stream.adaptive_bit("cell", fullness, hit, history[column])
        history[column] = (2 * history[column] + hit) % 4
        if hit:
            count -= 1
            yield column


def read_entries(stream, total, columns, prior, levels):
    """The value of each index, which is None where floats follow."""
    learns = prior != 7
    base = (1, 2, 4, 8, 16, 32, 128, 1)[prior]
    hits, history, signs = [0] * columns, collections.Counter(), Signs(learns)

    def summed():
        return [*itertools.accumulate((h + base for h in reversed(hits)), initial=0)][::-1]

    entries, row, weights, known = {}, -1, summed(), 0
    while len(entries) < total:
        row += stream.count("rows")
        count, done = stream.count("entries"), len(entries)
        wait = max(min(columns // 8, total // 16), columns // 32, min(done // 16, 4 * columns))
        if learns and done - known > wait:
            if weights[0] > 2**30 or weights[0] // columns > 2048:
                hits = [h // 2 for h in hits]
            weights, known = summed(), done
        if count <= columns // 4:
            found = sparse_row(stream, weights, count)
        else:
            found = dense_row(stream, history if learns else collections.Counter(), columns, count)
        for column in found:
            hits[column] += 16
            value = signs.read(stream, column) * levels[0] if levels else None
            own = count * (weights[column] - weights[column + 1])
            heat = clamp(weights[0].bit_length() - own.bit_length() + 2, 0, 11)
            if len(levels) == 2 and stream.adaptive_bit("large", heat):
                value = math.copysign(levels[1], value)
            entries[row * columns + column] = value
        signs.end_row()
    return entries


def varint(data):
    length = next(i for i, byte in enumerate(data) if byte < 128) + 1
    return sum(byte % 128 << 7 * i for i, byte in enumerate(data[:length])), data[length:]


def decode_payload(payload, shape):
    """The values of a payload of one tensor, by flat index."""
    assert payload[0] == 2
    kind, prior = divmod(payload[1] - 192, 8)
    total, rest = varint(payload[2:])
    levels = struct.unpack_from("<" + "f" * (0, 0, 1, 2, 1)[kind], rest)
    rest = rest[4 * len(levels) :]
    stream = Stream(rest)
    columns = math.prod(shape[1:] if len(shape) > 1 else shape)
    entries = read_entries(stream, total, columns, prior, levels)
    rest = rest[max(stream.length(), math.ceil(total / 32)) :]
    if levels:
        assert not rest
        return entries
    floats = (
        rest
        if kind == 0
        else b"".join(b"\0\0" + bytes(b) for b in itertools.batched(rest, 2, strict=True))
    )
    return dict(zip(entries, struct.unpack(f"<{total}f", floats), strict=True))


def payload_of(encoded):
    """Of the bytes of gradwire.encode."""
    length, rest = varint(encoded[4:])
    length, rest = varint(rest[length:])
    return rest[:length]
