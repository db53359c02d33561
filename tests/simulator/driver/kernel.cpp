// Loads a kernel, and runs it. Blocks run in a random order, and so do a block's warps from one barrier to the next.
#include "kernel.h"

#include <cfenv>
#include <numeric>
#include <random>

namespace sim {
namespace {

// The first registers, as in assembler.py. The parameters follow.
enum { THREAD, LANE, BLOCK, THREADS, BLOCKS, PARAMETERS };

std::mt19937 generator;  // with a fixed seed, so that a failure repeats
int64_t launches;
int block_limit;

template <class Value> Value next(std::istream &text) {
    Value value;
    if (!(text >> value)) throw std::runtime_error("the image is not from assembler.py");
    return value;
}

std::vector<int> next_list(std::istream &text) {
    std::vector<int> list(next<int>(text));
    for (int &item : list) item = next<int>(text);
    return list;
}

Instruction::Kind kind_of(const std::string &opcode) {
    if (opcode.starts_with("bra") || opcode == "brx.idx") return Instruction::BRANCH;
    if (opcode == "exit") return Instruction::EXIT;
    if (opcode == "bar.sync" || opcode == "barrier.sync") return Instruction::BARRIER;
    return opcode.find(".sync") == opcode.npos ? Instruction::PLAIN : Instruction::COLLECTIVE;
}

struct Warp {
    int index;
    Register *registers;
    Lanes alive;
    std::array<size_t, WARP_SIZE> positions;  // of each thread's next instruction

    void move(Lanes lanes, size_t position) {
        for_each(lanes, [&](int lane) { positions[lane] = position; });
    }

    // Returns the threads that are furthest behind, other than those that wait for the rest of the warp.
    Lanes choose(const std::vector<Instruction> &code) const {
        auto rank = [&](int lane) {
            return std::pair(code[positions[lane]].kind >= Instruction::COLLECTIVE, positions[lane]);
        };
        auto best = rank(std::countr_zero(alive));
        for_each(alive, [&](int lane) { best = std::min(best, rank(lane)); });
        Lanes chosen = 0;
        for_each(alive, [&](int lane) { chosen |= Lanes(rank(lane) == best) << lane; });
        if (best.first && chosen != alive) throw std::runtime_error("a warp's threads wait at different places");
        return chosen;
    }

    Lanes guarded(Lanes lanes, const Instruction &instruction) const {
        if (instruction.guard < 0) return lanes;
        Lanes set = 0;
        for_each(lanes, [&](int lane) { set |= Lanes(registers[instruction.guard][lane] & 1) << lane; });
        return instruction.guard_value ? set : lanes & ~set;
    }

    // Runs some threads together, until they may part. Returns whether they have stopped at a barrier.
    bool run_together(Lanes lanes, const std::vector<Instruction> &code, Memory &memory) {
        for (size_t position = positions[std::countr_zero(lanes)];; position++) {
            const Instruction &instruction = code.at(position);
            if (instruction.kind >= Instruction::COLLECTIVE && lanes != alive) {
                move(lanes, position);
                return false;
            }
            Operands operands{registers, instruction.operands, guarded(lanes, instruction), index, memory};
            if (!operands.lanes) continue;
            if (instruction.effect) {
                instruction.effect(operands);
                continue;
            }
            move(lanes, position + 1);
            if (instruction.kind == Instruction::EXIT) alive &= ~operands.lanes;
            if (instruction.kind == Instruction::BRANCH)  // to its only operand, or to the one that the first chooses
                for_each(operands.lanes, [&](int lane) {
                    positions[lane] = operands[operands.size() == 1 ? 0 : 1 + uint32_t(operands[0][lane])][lane];
                });
            return instruction.kind == Instruction::BARRIER;
        }
    }

    void run_to_barrier(const std::vector<Instruction> &code, Memory &memory) {
        while (alive && !run_together(choose(code), code, memory)) {
        }
    }
};

// The host may flush denormals to zero, and a device does not.
struct DefaultArithmetic {
    std::fenv_t hosts;
    DefaultArithmetic() { std::fegetenv(&hosts), std::fesetenv(FE_DFL_ENV); }
    ~DefaultArithmetic() { std::fesetenv(&hosts); }
};

}  // namespace

Kernel::Kernel(std::istream &text)
    : name(next<std::string>(text)), register_count(next<int>(text)), parameter_sizes(next_list(text)) {
    constants.resize(next<int>(text));
    for (auto &[index, value] : constants) text >> index >> value;
    code.resize(next<int>(text));
    for (Instruction &instruction : code) {
        auto opcode = next<std::string>(text);
        instruction = {kind_of(opcode), next<int>(text), next<bool>(text), next_list(text), nullptr};
        if (instruction.kind == Instruction::PLAIN || instruction.kind == Instruction::COLLECTIVE)
            instruction.effect = decode(opcode);
    }
}

void Kernel::run(int device, int blocks, int threads, size_t shared_size,
                 const std::vector<uint64_t> &arguments) const {
    static auto &storage = *new std::vector<Register>;
    std::vector<Warp> warps(threads / WARP_SIZE);
    storage.resize(std::max(storage.size(), warps.size() * register_count));
    for (int index = 0; Warp &warp : warps) {
        warp.index = index++;
        Register *registers = warp.registers = &storage[warp.index * register_count];
        std::iota(registers[THREAD].begin(), registers[THREAD].end(), warp.index * WARP_SIZE);
        std::iota(registers[LANE].begin(), registers[LANE].end(), 0);
        registers[THREADS].fill(threads);
        registers[BLOCKS].fill(blocks);
        for (size_t i = 0; i < arguments.size(); i++) registers[PARAMETERS + i].fill(arguments[i]);
        for (auto [constant, value] : constants) registers[constant].fill(value);
    }

    std::vector<int> order(block_limit ? std::min(blocks, block_limit) : blocks);
    std::iota(order.begin(), order.end(), blocks - order.size());
    std::ranges::shuffle(order, generator);
    DefaultArithmetic arithmetic;
    Memory memory(device, shared_size);
    launches++;
    for (int block : order) {
        memory.begin_block();
        for (Warp &warp : warps) {
            warp.registers[BLOCK].fill(block);
            warp.move(warp.alive = ~Lanes(0), 0);
        }
        while (std::ranges::any_of(warps, &Warp::alive)) {
            std::ranges::shuffle(warps, generator);
            for (Warp &warp : warps) warp.run_to_barrier(code, memory);
            memory.pass_barrier();
        }
    }
}

// ---- For Python

extern "C" {
int64_t sim_launches() { return launches; }
void sim_run_last_blocks_only(int count) { block_limit = count; }
void sim_seed_order(uint64_t seed) { generator.seed(seed); }
}

}  // namespace sim
