"""The gated rule in Gluon, for Hopper and K from 65 to 128.

`forward` does the work of the plain `prepare` and `scan`. After the shared reverse scan, `backward`
does that of `rescan` and `gradients`. In both, a program scans one head's 128 value columns with
three warpgroups. One runs `recurrence`, and hands each chunk's S and U to the others through shared
memory, so neither reaches global memory. Split sequences need their inverses before the first pass,
and take them from `inverse`'s own kernel.
"""
