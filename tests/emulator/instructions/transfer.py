"""Loads, stores, atomics and asynchronous copies."""

import numpy as np

from ..access import BEGIN_COPY, END_COPY, LOAD, READ_ONLY, STORE, STRONG, WEAK
from ..errors import Fault, Refusal
from ..memory import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_BITS, transfer
from ..operands import TYPES, elements, literal, split_address, table, unsigned
from ..rounding import flush
from .registry import instruction

ELEMENT = r"(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"
SCOPE = r"\.(?:cta|gpu|sys)"
ORDERING = rf"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:{SCOPE})?"
WINDOWS = {"global": 0, "const": 0, "shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
ATOMICS = {
    # Global float32 atomics flush subnormal numbers.
    "add": lambda old, value: flush(flush(old) + flush(value)) if old.dtype == np.float32 else old + value,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: np.where(old == expected, value, old),
}


def vector(text, count):
    members = elements(text)
    if len(members) != int(count or 1):
        raise Refusal(f"`{text}` has the wrong length")
    return members


@instruction(rf"ld(\.volatile|\.(?:relaxed|acquire){SCOPE})?(?:\.(global|shared|local|const))?{ELEMENT}")
def load(operands, ordering, space, count, kind):
    return loading(operands, STRONG if ordering else WEAK, space, count, kind)


@instruction(rf"(?:ld\.global\.nc|ldu\.global){ELEMENT}")
def load_read_only(operands, count, kind):
    return loading(operands, READ_ONLY, "global", count, kind)


def loading(operands, strength, space, count, kind):
    destination, address = operands.expect(2)
    members = vector(destination, count)
    locate, write = operands.address(address), operands.writer(members, kind)

    def step(registers, batch):
        values = np.zeros((batch.size, len(members)), TYPES[kind])
        transfer(batch, space, LOAD, locate(registers), batch.threads, values, strength=strength)
        write(registers, np.ascontiguousarray(values.T))

    return step


@instruction(rf"st(\.volatile|\.(?:relaxed|release){SCOPE})?(?:\.(global|shared|local))?{ELEMENT}")
def store(operands, ordering, space, count, kind):
    address, source = operands.expect(2)
    locate = operands.address(address)
    readers = [operands.reader(member, kind) for member in vector(source, count)]

    def step(registers, batch):
        values = table(readers, registers, batch.size, TYPES[kind])
        transfer(batch, space, STORE, locate(registers), batch.threads, values, strength=STRONG if ordering else WEAK)

    return step


@instruction(rf"(ld|st)\.param{ELEMENT}")
def parameter(operands, name, count, kind):
    """A parameter lives in 64-bit registers, so an access extracts or inserts a bit field."""
    value, address = operands.expect(2)[:: 1 if name == "ld" else -1]
    variable, offset = split_address(address)
    words, size = operands.names.find(variable), TYPES[kind].itemsize
    steps = []
    for index, member in enumerate(vector(value, count)):
        word, byte = divmod(offset + index * size, 8)
        if not isinstance(words, list) or not 0 <= word < len(words) or byte % size:
            raise Refusal("this is not an aligned part of a parameter")
        build = extract if name == "ld" else insert
        steps.append(build(operands, member, words[word], 8 * byte, kind))

    def step(registers, batch):
        for part in steps:
            part(registers, batch)

    return step


def extract(operands, member, word, shift, kind):
    bits, dtype = TYPES[unsigned(kind)], TYPES[kind]
    readers = [operands.reader(word, "u64")]
    return operands.assign(member, kind, lambda whole: (whole >> shift).astype(bits).view(dtype), readers)


def insert(operands, member, word, shift, kind):
    bits = TYPES[unsigned(kind)]
    kept = ~np.uint64(np.iinfo(bits).max << shift)
    readers = [operands.reader(word, "u64"), operands.reader(member, kind)]
    return operands.assign(word, "u64", lambda old, new: old & kept | new.view(bits).astype("u8") << shift, readers)


@instruction(r"cvta(\.to)?\.(global|const|shared|local)\.u64")
def convert_address(operands, from_generic, space):
    base = np.array([WINDOWS[space] << WINDOW_BITS], np.uint64)
    move = np.subtract if from_generic else np.add
    return operands.compute(lambda address: move(address, base), "u64", "u64")


@instruction(rf"(atom|red){ORDERING}(?:\.global)?\.({'|'.join(ATOMICS)})\.([bsuf](?:32|64))")
def atomic(operands, name, operation, kind):
    texts = operands.expect(2 + (name == "atom") + (operation == "cas"))
    destination, address, *sources = texts if name == "atom" else ["_", *texts]
    locate, readers = operands.address(address), [operands.reader(source, kind) for source in sources]
    write = operands.writer([destination], kind)

    def step(registers, batch):
        addresses = np.broadcast_to(locate(registers), batch.size).copy()
        arguments = table(readers, registers, batch.size, TYPES[kind]).T
        old, new = np.zeros((2, batch.size, 1), TYPES[kind])
        waiting = batch.threads
        while len(waiting):
            # Each round serves one thread per address.
            chosen = np.unique(addresses[waiting], return_index=True)[1]
            threads, waiting = waiting[chosen], np.delete(waiting, chosen)
            transfer(batch, "global", LOAD, addresses, threads, old, strength=STRONG)
            new[threads, 0] = ATOMICS[operation](old[threads, 0], *arguments[:, threads])
            transfer(batch, "global", STORE, addresses, threads, new, strength=STRONG)
        write(registers, old.T)

    return step


@instruction(rf"fence\.(?:sc|acq_rel){SCOPE}")
@instruction(r"membar\.(?:cta|gl|sys)")
def fence(operands):
    return lambda registers, batch: None


@instruction(r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::(?:64|128|256)B)?")
def begin_copy(operands, caching):
    destination, source, size_text = operands.texts[:3]
    size = int(literal(size_text, "u32")[0])
    if size not in ((4, 8, 16) if caching == "ca" else (16,)) or len(operands.texts) > 4:
        raise Refusal(f"cp.async.{caching} has no such form")
    locate_destination, locate_source = operands.address(destination), operands.address(source)
    read_length = operands.reader(operands.texts[-1], "u32")

    def step(registers, batch):
        threads, sources = batch.threads, locate_source(registers)
        lengths = np.broadcast_to(read_length(registers), batch.size)[threads]
        if lengths.max(initial=0) > size:
            raise Fault(f"a source size of {lengths.max()} exceeds the copy's {size} bytes")
        values = np.zeros((batch.size, size), np.uint8)
        transfer(batch, "global", LOAD, sources, threads[lengths == size], values)
        for length in set(lengths[(lengths > 0) & (lengths < size)].tolist()):
            part = np.zeros((batch.size, length), np.uint8)
            transfer(batch, "global", LOAD, sources, threads[lengths == length], part, alignment=size)
            values[:, :length] |= part
        addresses = locate_destination(registers)
        transfer(batch, "shared", BEGIN_COPY, addresses, threads, values)
        batch.shared.copies.append((addresses, threads, batch.shared.committed_groups[threads], values))

    return step


@instruction(r"cp\.async\.commit_group")
def commit_copies(operands):
    def step(registers, batch):
        batch.shared.committed_groups[batch.threads] += 1

    return step


@instruction(r"cp\.async\.wait_(group|all)")
def wait_for_copies(operands, extent):
    # Waiting for all includes the group that has not been committed yet.
    allowed = int(literal(operands.expect(1)[0], "u32")[0]) if extent == "group" else -1

    def step(registers, batch):
        shared = batch.shared
        copies, shared.copies = shared.copies, []
        for addresses, threads, groups, values in copies:
            done = batch.active[threads] & (groups < shared.committed_groups[threads] - allowed)
            transfer(batch, "shared", END_COPY, addresses, threads[done], values)
            if not done.all():
                shared.copies.append((addresses, threads[~done], groups[~done], values))

    return step
