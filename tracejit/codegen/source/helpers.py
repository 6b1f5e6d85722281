"""The functions that a kernel's source may need beside it, as text. Each has NumPy's answer at its edge cases.

`{floor}`, `{rint}` and `{fmod}` stand for the device's float64 functions.
"""

HELPERS = {
    "sort_by_key": '''
def sort_by_key(keys, values):
    """Sort both arrays in place, stably, by insertion."""
    for position in range(1, len(keys)):
        key, value, place = keys[position], values[position], position
        while place > 0 and keys[place - 1] > key:
            keys[place], values[place] = keys[place - 1], values[place - 1]
            place -= 1
        keys[place], values[place] = key, value
''',
    "float_remainder": '''
def float_remainder(a, b):
    """Return a % b, which has the sign of b."""
    remainder = {fmod}(np.float64(a), np.float64(b))
    if remainder == 0:
        return math.copysign(0.0, b)
    return remainder + b if (b < 0) != (remainder < 0) else remainder
''',
    "float_floor_divide": '''
def float_floor_divide(a, b):
    """Return a // b, made to agree with the exact remainder."""
    a, b = np.float64(a), np.float64(b)
    if b == 0:
        return a / b
    remainder = {fmod}(a, b)
    quotient = (a - remainder) / b
    if remainder != 0 and (b < 0) != (remainder < 0):
        quotient -= 1
    if quotient == 0:
        return math.copysign(0.0, a / b)
    whole = {floor}(quotient)
    return whole + 1 if quotient - whole > 0.5 else whole
''',
    "signed_fmod": '''
def signed_fmod(a, b):
    """Return the remainder that has the sign of a."""
    if b == 0 or b == -1:
        return 0
    remainder = a % b
    return remainder - b if remainder != 0 and (a < 0) != (b < 0) else remainder
''',
    "integer_power": '''
def integer_power(base, exponent):
    """Return base ** exponent of two uint64 numbers, wrapping around."""
    result, one = np.uint64(1), np.uint64(1)
    while exponent:
        if exponent & one:
            result *= base
        base *= base
        exponent >>= one
    return result
''',
    "logaddexp": '''
def logaddexp(a, b):
    """Return log(exp(a) + exp(b)) without overflow."""
    if a == b:
        return a + math.log(2.0)
    return (a if a > b else b) + math.log1p(math.exp(-abs(a - b)))
''',
    "scramble": '''
def scramble(counter, first_key, second_key):
    """Return a keyed permutation of a uint32, whose values pass for random."""
    x = np.uint32(counter + first_key)
    for key in (np.uint32(0), second_key):
        x = np.uint32(x ^ key)
        x = np.uint32(np.uint32(x ^ (x >> 16)) * np.uint32(0x7FEB352D))
        x = np.uint32(np.uint32(x ^ (x >> 15)) * np.uint32(0x846CA68B))
        x = np.uint32(x ^ (x >> 16))
    return x
''',
    "truncate": '''
def truncate(x, bits):
    """Return the integer part of a float, or the least integer of that many bits if it does not fit, as x86 does."""
    return np.int64(x) if abs(x) < math.ldexp(1.0, bits - 1) else np.int64(-1) << (bits - 1)
''',
    "decode_half": '''
def decode_half(bits, digits, bias):
    """Return the value of a 16-bit float that has `digits` bits of fraction."""
    field, fraction = (np.int64(bits) & 0x7FFF) >> digits, np.int64(bits) & ((1 << digits) - 1)
    if field == 2 * bias + 1:
        size = math.nan if fraction else math.inf
    else:
        whole = fraction + (1 << digits) if field else fraction
        size = math.ldexp(np.float64(whole), np.int32(max(field, 1) - bias - digits))
    return np.float32(-size if bits >= 0x8000 else size)
''',
    "encode_half": '''
def encode_half(x, digits, bias):
    """Return the bits of the nearest 16-bit float that has `digits` bits of fraction."""
    size, infinity = abs(np.float64(x)), (2 * bias + 1) << digits
    sign = 0x8000 if math.copysign(1.0, x) < 0 else 0
    if size != size:
        return np.uint16(infinity | 1 << (digits - 1))
    if size >= math.ldexp(1.0, bias + 1):
        return np.uint16(sign | infinity)
    exponent = max(math.frexp(size)[1] - 1, 1 - bias) if size else 1 - bias
    steps = np.int64({rint}(math.ldexp(size, np.int32(digits - exponent))))
    return np.uint16(sign | ((exponent + bias - 1) << digits) + steps)
''',
}

# numba has no fused multiply-add for the CPU.
CPU_FMA = '''
@numba.extending.intrinsic
def fma(typing_context, a, b, c):
    """Return a * b + c, rounded once."""
    return a(a, b, c), lambda context, builder, signature, values: builder.fma(*values)
'''
