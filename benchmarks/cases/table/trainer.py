# %% Combination locks: tabular GRPO, no nn.Module and no torch.optim.
# Shapes: G guesses, B locks, D dials, K digits. The group is always axis 0.
import torch
import torch.nn.functional as F

torch.manual_seed(3)

n_locks, D, K = 10, 3, 5
G, B = 12, 6
n_iters, mu = 40, 3
lr, eps, beta, tau = 16.0, 0.2, 0.03, 1.5

secret = torch.randint(K, (n_locks, D))
theta = torch.randn(n_locks, D, K, requires_grad=True)
theta_ref = theta.detach().clone()


def log_pi(table, locks):
    return torch.log_softmax(table[locks] / tau, dim=-1)  # B D K


def gumbel(*shape):
    u = torch.rand(shape).clamp_min(1e-10)
    return -torch.log(-torch.log(u))


# %% Train
curve = []
for it in range(n_iters):
    locks = torch.randperm(n_locks)[:B]

    with torch.no_grad():
        noise = gumbel(G, B, D, K)
        guess = (theta[locks] / tau + noise).argmax(-1)  # G B D
        hot = F.one_hot(guess, K).float()
        lp_old = (hot * log_pi(theta, locks)).sum(-1)

    R = 1 - (guess - secret[locks]).abs().float().mean(-1) / (K - 1)  # G B
    A = (R - R.mean(0)) / (R.std(0) + 1e-3)
    A = A[..., None]

    for k in range(mu):
        lp_all = log_pi(theta, locks)
        lp = (hot * lp_all).sum(-1)
        rho = (lp - lp_old).exp()
        J = torch.stack([rho * A, rho.clip(1 - eps, 1 + eps) * A]).amin(0).mean()
        lq_all = log_pi(theta_ref, locks)
        KL = (lp_all.exp() * (lp_all - lq_all)).sum(-1).mean()
        L = beta * KL - J

        L.backward()
        with torch.no_grad():
            theta -= lr * theta.grad
        theta.grad = None

    curve.append(R.mean().item())

# %% Result
print(f"dials solved: {(theta.argmax(-1) == secret).float().mean():.0%}")
print(f"mean reward: first {curve[0]:.3f}, last {curve[-1]:.3f}")
