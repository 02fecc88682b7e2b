"""The sampler, the particle filter and the smoother. They depend on states and energies, not on the object kind.

Input: the previous posterior, the dynamics and the energy terms. Output: the next posterior.
"""
