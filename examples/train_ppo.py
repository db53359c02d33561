"""Trains Stable-Baselines3's PPO on CartPole, as it is and under `fusestep.patch()`, and compares the two."""

import argparse
import contextlib
import statistics
import time

from stable_baselines3 import PPO

import fusestep

ROLLOUT = 2048  # PPO's default number of steps between updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=15, help="default: %(default)s")
    args = parser.parse_args()
    if args.rollouts < 1:
        parser.error("--rollouts must be at least 1")

    contexts = {"stock": contextlib.nullcontext, "fusestep": fusestep.patch}
    agents, seconds = {}, dict.fromkeys(contexts, 0.0)
    for rollout in range(args.rollouts):
        for name, context in contexts.items():  # in turns, so that a noisy machine slows both alike
            with context():
                if name not in agents:
                    agents[name] = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
                agents[name].set_random_seed(rollout)
                start = time.perf_counter()
                agents[name].learn(ROLLOUT, reset_num_timesteps=False)
                seconds[name] += time.perf_counter() - start

    print(f"{'':10}{'reward':>8}{'eps':>8}{'seconds':>9}")
    for name, agent in agents.items():
        reward = statistics.fmean(episode["r"] for episode in agent.ep_info_buffer)
        print(f"{name:10}{reward:8.1f}{agent.policy.optimizer.defaults['eps']:8}{seconds[name]:9.1f}")
    print(f"{seconds['stock'] / seconds['fusestep']:.2f}x as fast")
    print(fusestep.explain(agents["fusestep"].policy.optimizer).splitlines()[0])


if __name__ == "__main__":
    main()
