// What each PTX instruction does. Approximate instructions, such as ex2.approx, are exact here.
#include <cfenv>
#include <cmath>
#include <cstring>
#include <sstream>

#include "kernel.h"

namespace sim {
namespace {

using Wide = __int128;  // holds every integer, signed or not

// An operand's type. All floats are computed as doubles, which round to the same float32 in every operation but fma.
struct Type {
    char kind;  // 's', 'u', 'b' for bits, 'f', or 'h' for bfloat16
    int bits;
    int count = 1;         // 2 for a pair in one register
    bool flushes = false;  // denormals to zero

    bool is_float() const { return kind == 'f' || kind == 'h'; }
    uint64_t mask() const { return ~uint64_t(0) >> (64 - bits); }
    uint64_t sign_bit() const { return uint64_t(1) << (bits - 1); }
    Wide integer(uint64_t raw) const {
        return kind == 's' ? Wide(int64_t(raw << (64 - bits)) >> (64 - bits)) : Wide(raw & mask());
    }
    float flushed(float value) const {
        return flushes && !std::isnormal(value) && !std::isinf(value) ? value * 0 : value;
    }

    double real(uint64_t raw) const {
        if (bits == 64) return std::bit_cast<double>(raw);
        if (bits == 32) return flushed(std::bit_cast<float>(uint32_t(raw)));
        if (kind == 'h') return std::bit_cast<float>(uint32_t(raw << 16));
        return std::bit_cast<_Float16>(uint16_t(raw));
    }

    uint64_t rounded(double value) const {
        if (bits == 64) return std::bit_cast<uint64_t>(value);
        if (std::isnan(value)) return mask() >> 1;  // the hardware has one NaN
        if (bits == 16 && kind == 'f') return std::bit_cast<uint16_t>(_Float16(value));
        auto single = std::bit_cast<uint32_t>(flushed(float(value)));
        return bits == 32 ? single : (single + 0x7FFF + (single >> 16 & 1)) >> 16;
    }
};

constexpr Type PREDICATE{'u', 1}, U32{'u', 32};

// An opcode, cut at its dots.
struct Opcode {
    std::string text, name;
    std::vector<Type> types;
    std::set<std::string> modifiers;

    explicit Opcode(const std::string &text) : text(text) {
        std::istringstream words(text);
        std::getline(words, name, '.');
        for (std::string word; std::getline(words, word, '.');) {
            int count = word.ends_with("x2") ? 2 : 1;
            if (word == "pred") types.push_back(PREDICATE);
            else if (word.starts_with("bf16")) types.push_back({'h', 16, count});
            else if (std::strchr("subf", word[0]) && std::isdigit(word[1]))
                types.push_back({word[0], std::stoi(word.substr(1)), count, has("ftz")});
            else modifiers.insert(word.substr(0, word.find("::")));
        }
    }

    bool has(const char *modifier) const { return modifiers.contains(modifier); }

    // Throws if there is another modifier, since it might change the result.
    void allow(std::set<std::string> known) const {
        if (!std::ranges::includes(known, modifiers)) refuse();
    }

    [[noreturn]] void refuse() const { throw std::runtime_error("the simulator lacks the instruction " + text); }
};

// An instruction that sets its first operand to `function(operands, lane)`.
template <class Function> Effect setting(Function function) {
    return [=](const Operands &x) __attribute__((flatten)) {
        Register &result = x[0];
        const Function local = function;  // which no store can change, so that the loop decodes its types only once
        for_each(x.lanes, [&](int lane) { result[lane] = local(x, lane); });
    };
}

Effect with_rounding(const Opcode &op, Effect effect) {
    if (!op.has("rz") && !op.has("rm") && !op.has("rp")) return effect;
    if (op.types[0].kind == 'h') op.refuse();
    int mode = op.has("rz") ? FE_TOWARDZERO : op.has("rm") ? FE_DOWNWARD : FE_UPWARD;
    return [=](const Operands &x) {
        std::fesetround(mode);
        effect(x);
        std::fesetround(FE_TONEAREST);
    };
}

double saturated(double value, double low, double high) { return std::isnan(value) ? 0 : std::clamp(value, low, high); }

// ---- Arithmetic

double least(double a, double b) { return a == b ? (std::signbit(a) ? a : b) : std::isnan(a) || b < a ? b : a; }

Effect float_arithmetic(const Opcode &op) {
    using Function = double (*)(double, double, double);
    static const std::map<std::string, Function> functions = {
        {"add", [](double a, double b, double) { return a + b; }},
        {"sub", [](double a, double b, double) { return a - b; }},
        {"mul", [](double a, double b, double) { return a * b; }},
        {"div", [](double a, double b, double) { return a / b; }},
        {"fma", [](double a, double b, double c) { return std::fma(a, b, c); }},
        {"fma.f32", [](double a, double b, double c) -> double { return std::fmaf(a, b, c); }},
        {"neg", [](double a, double, double) { return -a; }},
        {"abs", [](double a, double, double) { return std::fabs(a); }},
        {"copysign", [](double a, double b, double) { return std::copysign(b, a); }},
        {"min", [](double a, double b, double) { return least(a, b); }},
        {"max", [](double a, double b, double) { return -least(-a, -b); }},
        {"sqrt", [](double a, double, double) { return std::sqrt(a); }},
        {"rsqrt", [](double a, double, double) { return 1 / std::sqrt(a); }},
        {"rcp", [](double a, double, double) { return 1 / a; }},
        {"ex2", [](double a, double, double) { return std::exp2(a); }},
        {"lg2", [](double a, double, double) { return std::log2(a); }},
    };
    op.allow({"rn", "rz", "rm", "rp", "ftz", "approx", "full", "sat", "NaN"});
    Type type = op.types[0];
    auto found = functions.find(op.name == "fma" && type.bits == 32 ? "fma.f32" : op.name);
    if (found == functions.end()) op.refuse();
    bool saturates = op.has("sat"), keeps_nan = op.has("NaN");
    return with_rounding(op, setting([=, function = found->second](const Operands &x, int lane) {
                             uint64_t result = 0;
                             for (int shift = 0; shift < type.count * type.bits; shift += type.bits) {
                                 auto read = [&](int position) {
                                     return position < x.size() ? type.real(x[position][lane] >> shift) : 0;
                                 };
                                 double a = read(1), b = read(2);
                                 double value = keeps_nan && std::isunordered(a, b) ? NAN : function(a, b, read(3));
                                 result |= type.rounded(saturates ? saturated(value, 0, 1) : value) << shift;
                             }
                             return result;
                         }));
}

uint64_t permuted(uint64_t bytes, uint64_t selectors) {
    uint64_t result = 0;
    for (int byte = 0; byte < 4; byte++, selectors >>= 4) {
        auto chosen = int8_t(bytes >> 8 * (selectors & 7));
        result |= uint64_t(uint8_t(selectors & 8 ? chosen >> 7 : chosen)) << 8 * byte;
    }
    return result;
}

Effect integer_arithmetic(const Opcode &op) {
    op.allow({"lo", "hi", "wide", "l", "r", "wrap", "clamp", "relu"});
    Type type = op.types[0];
    if (type.count != 1) op.refuse();
    const std::string &name = op.name;
    auto unary = [=](auto function) {
        return setting([=](const Operands &x, int lane) { return function(type.integer(x[1][lane])); });
    };
    auto binary = [=](auto function, Type second) {
        return setting([=](const Operands &x, int lane) {
            return function(type.integer(x[1][lane]), second.integer(x[2][lane]));
        });
    };
    if (name == "not") return unary(std::bit_not());
    if (name == "neg") return unary(std::negate());
    if (name == "abs") return unary([](Wide a) { return a < 0 ? -a : a; });
    if (name == "clz") return unary([=](uint64_t a) { return type.bits - std::bit_width(a); });
    if (name == "popc") return unary([](uint64_t a) { return std::popcount(a); });
    if (name == "add") return binary(std::plus(), type);
    if (name == "sub") return binary(std::minus(), type);
    if (name == "and") return binary(std::bit_and(), type);
    if (name == "or") return binary(std::bit_or(), type);
    if (name == "xor") return binary(std::bit_xor(), type);
    auto rectified = [has_relu = op.has("relu")](Wide a) { return has_relu && a < 0 ? Wide(0) : a; };
    if (name == "min") return binary([=](Wide a, Wide b) { return rectified(std::min(a, b)); }, type);
    if (name == "max") return binary([=](Wide a, Wide b) { return rectified(std::max(a, b)); }, type);
    if (name == "div") return binary([](Wide a, Wide b) { return b ? a / b : -1; }, type);
    if (name == "rem") return binary([](Wide a, Wide b) { return b ? a % b : -1; }, type);
    if (name == "shl") return binary([](Wide a, Wide b) { return a << std::min<Wide>(b, 64); }, U32);
    if (name == "shr") return binary([](Wide a, Wide b) { return a >> std::min<Wide>(b, 64); }, U32);
    if (name == "mul" || name == "mad") {
        return setting([=, shift = op.has("hi") ? type.bits : 0](const Operands &x, int lane) {
            Wide product = type.integer(x[1][lane]) * type.integer(x[2][lane]);
            return (product >> shift) + (x.size() > 3 ? x[3][lane] : 0);
        });
    }
    if (name == "shf") {
        return setting([wraps = op.has("wrap"), is_left = op.has("l")](const Operands &x, int lane) {
            uint64_t both = x[2][lane] << 32 | uint32_t(x[1][lane]);
            uint32_t count = wraps ? x[3][lane] & 31 : std::min<uint32_t>(x[3][lane], 32);
            return is_left ? both << count >> 32 : both >> count;
        });
    }
    if (name == "bfe") {
        return setting([=](const Operands &x, int lane) {
            Type field{type.kind, std::min<int>(uint8_t(x[3][lane]), 64)};
            return field.bits ? field.integer(type.integer(x[1][lane]) >> std::min<int>(uint8_t(x[2][lane]), 64)) : 0;
        });
    }
    if (name == "bfi") {
        return setting([](const Operands &x, int lane) {
            int start = std::min<int>(uint8_t(x[3][lane]), 64), length = std::min<int>(uint8_t(x[4][lane]), 64);
            Wide field = ((Wide(1) << length) - 1) << start;
            return (x[2][lane] & ~field) | (Wide(x[1][lane]) << start & field);
        });
    }
    if (name == "prmt") {
        return setting(
            [](const Operands &x, int lane) { return permuted(x[2][lane] << 32 | uint32_t(x[1][lane]), x[3][lane]); });
    }
    op.refuse();
}

Effect comparison(const Opcode &op) {
    enum { LESS = 1, EQUAL = 2, MORE = 4, UNORDERED = 8 };
    static const std::map<std::string, int> relations = {
        {"eq", EQUAL}, {"ne", LESS | MORE},  {"lt", LESS},       {"le", LESS | EQUAL},
        {"gt", MORE},  {"ge", MORE | EQUAL}, {"lo", LESS},       {"ls", LESS | EQUAL},
        {"hi", MORE},  {"hs", MORE | EQUAL}, {"nan", UNORDERED}, {"num", LESS | EQUAL | MORE},
    };
    int accepted = 0;
    for (const std::string &word : op.modifiers) {
        if (relations.contains(word)) accepted = relations.at(word);
        else if (word.ends_with('u') && relations.contains(word.substr(0, 2)))
            accepted = relations.at(word.substr(0, 2)) | UNORDERED;
        else if (word != "ftz") op.refuse();
    }
    auto relate = [](auto a, auto b) { return a < b ? LESS : a == b ? EQUAL : a > b ? MORE : UNORDERED; };
    return [=, type = op.types[0]](const Operands &x) {
        if (x.size() != type.count + 2) op.refuse();
        for (int half = 0; half < type.count; half++) {  // a pair sets two predicates
            for_each(x.lanes, [&](int lane) {
                uint64_t a = x[type.count][lane] >> half * type.bits, b = x[type.count + 1][lane] >> half * type.bits;
                int found =
                    type.is_float() ? relate(type.real(a), type.real(b)) : relate(type.integer(a), type.integer(b));
                x[half][lane] = bool(found & accepted);
            });
        }
    };
}

Effect conversion(const Opcode &op) {
    op.allow({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi", "ftz", "sat"});
    Type to = op.types.at(0), from = op.types.at(1);
    if (from.count != 1) op.refuse();
    bool saturates = op.has("sat");
    Wide low = to.kind == 's' ? -Wide(to.sign_bit()) : 0, high = low + to.mask();
    double (*whole)(double) = [](double value) { return value; };
    if (op.has("rni")) whole = std::nearbyint;
    if (op.has("rzi")) whole = std::trunc;
    if (op.has("rmi")) whole = std::floor;
    if (op.has("rpi")) whole = std::ceil;
    auto convert = [=](uint64_t raw) -> uint64_t {
        if (from.is_float()) {
            double value = whole(from.real(raw));
            if (to.is_float()) return to.rounded(saturates ? saturated(value, 0, 1) : value);
            return std::clamp(Wide(saturated(value, low, high)), low, high);
        }
        Wide value = from.integer(raw);
        if (to.is_float()) return to.rounded(to.bits == 32 ? float(value) : double(value));
        return saturates ? std::clamp(value, low, high) : to.integer(value);
    };
    return with_rounding(op, setting([=](const Operands &x, int lane) {
                             return to.count == 1 ? convert(x[1][lane])
                                                  : convert(x[1][lane]) << to.bits | convert(x[2][lane]);
                         }));
}

// ---- Moving data

// `mov` to a register from a vector of parts, or the other way round.
Effect packing(const Opcode &op) {
    return [bits = op.types[0].bits, packs = op.name == "pack"](const Operands &x) {
        int parts = x.size() - 1;
        Type part{'u', bits / parts};
        for_each(x.lanes, [&](int lane) {
            uint64_t whole = packs ? 0 : x[parts][lane];
            for (int i = 0; i < parts; i++) {
                if (packs) whole |= (x[i + 1][lane] & part.mask()) << i * part.bits;
                else x[i][lane] = whole >> i * part.bits;
            }
            if (packs) x[0][lane] = whole;
        });
    };
}

Effect load_or_store(const Opcode &op) {
    op.allow({"global", "shared", "v2", "v4", "nc", "ca", "cg", "cs", "wb", "wt", "L1", "L2", "volatile"});
    if (!op.has("global") && !op.has("shared")) op.refuse();
    return [type = op.types[0], is_global = op.has("global"), loads = op.name == "ld"](const Operands &x) {
        int count = x.size() - 2, width = type.bits / 8, size = count * width, base = loads ? count : 0;
        for_each(x.lanes, [&](int lane) {
            uint64_t address = x[base][lane] + x[base + 1][lane];
            char bytes[40] = {};
            if (loads) {
                if (is_global) std::memcpy(bytes, x.memory.global(address, size), size);
                else x.memory.load_shared(x.warp, uint32_t(address), bytes, size);
                for (int i = 0; i < count; i++) {
                    uint64_t raw;
                    std::memcpy(&raw, bytes + i * width, sizeof raw);
                    x[i][lane] = type.integer(raw);
                }
            } else {
                for (int i = 0; i < count; i++) std::memcpy(bytes + i * width, &x[2 + i][lane], sizeof(uint64_t));
                if (is_global) std::memcpy(x.memory.global(address, size), bytes, size);
                else x.memory.store_shared(x.warp, uint32_t(address), bytes, size);
            }
        });
    };
}

// ---- Instructions of a whole warp

// ldmatrix and stmatrix move 8×8 matrices of 16-bit numbers. Eight threads give each one's rows, and every thread holds
// two of its numbers.
Effect matrix_access(const Opcode &op) {
    op.allow({"sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared"});
    return [transposes = op.has("trans"), loads = op.name == "ldmatrix"](const Operands &x) {
        int count = x.size() - 2, base = loads ? count : 0;
        Register addresses = x[base];
        for (int matrix = 0; matrix < count; matrix++) {
            Register &held = x[loads ? matrix : 2 + matrix];
            for (int row = 0; row < 8; row++) {
                uint32_t address = addresses[8 * matrix + row] + x[base + 1][0];
                uint16_t numbers[8];
                if (loads) x.memory.load_shared(x.warp, address, numbers, sizeof numbers);
                for (int column = 0; column < 8; column++) {
                    int place = transposes ? 8 * column + row : 8 * row + column;
                    char *half = reinterpret_cast<char *>(&held[place / 2]) + place % 2 * 2;
                    loads ? std::memcpy(half, &numbers[column], 2) : std::memcpy(&numbers[column], half, 2);
                }
                if (!loads) x.memory.store_shared(x.warp, address, numbers, sizeof numbers);
            }
        }
    };
}

Effect shuffle(const Opcode &op) {
    op.allow({"sync", "bfly", "idx"});
    return [=, is_butterfly = op.has("bfly")](const Operands &x) {
        if (x.size() != 5 || x[3][0] != WARP_SIZE - 1) op.refuse();  // within parts of a warp
        Register source = x[1];
        for_each(x.lanes, [&](int lane) { x[0][lane] = source[(x[2][lane] ^ (is_butterfly ? lane : 0)) % WARP_SIZE]; });
    };
}

Effect warp_reduction(const Opcode &op) {
    op.allow({"sync", "min", "max", "add"});
    if (op.types[0].is_float()) op.refuse();
    return [type = op.types[0], is_min = op.has("min"), is_max = op.has("max")](const Operands &x) {
        Register source = x[1];
        for_each(x.lanes, [&](int lane) {
            Wide result = type.integer(source[lane]);
            for_each(x[2][lane] & ~(1u << lane), [&](int other) {
                Wide value = type.integer(source[other]);
                result = is_min ? std::min(result, value) : is_max ? std::max(result, value) : result + value;
            });
            x[0][lane] = result;
        });
    };
}

Effect effect_of(const Opcode &op) {
    const std::string &name = op.name;
    if (op.text == "bar.warp.sync") return [](const Operands &) {};
    if (op.types.empty()) op.refuse();
    if (name == "mov" || op.text.starts_with("cvta.to.global") || op.text.starts_with("cvta.global"))
        return setting([](const Operands &x, int lane) { return x[1][lane]; });
    if (name == "selp") return setting([](const Operands &x, int lane) { return x[x[3][lane] & 1 ? 1 : 2][lane]; });
    if (name == "setp") return comparison(op);
    if (name == "cvt") return conversion(op);
    if (name == "pack" || name == "unpack") return packing(op);
    if (name == "ld" || name == "st") return load_or_store(op);
    if (name == "ldmatrix" || name == "stmatrix") return matrix_access(op);
    if (name == "shfl") return shuffle(op);
    if (name == "redux") return warp_reduction(op);
    return op.types[0].is_float() ? float_arithmetic(op) : integer_arithmetic(op);
}

}  // namespace

Effect decode(const std::string &opcode) {
    static auto &known = *new std::map<std::string, Effect>;
    auto found = known.find(opcode);
    if (found == known.end()) found = known.emplace(opcode, effect_of(Opcode(opcode))).first;
    return std::cref(found->second);
}

}  // namespace sim
