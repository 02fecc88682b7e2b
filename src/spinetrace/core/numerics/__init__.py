"""Numerical utilities on plain arrays: compilation, threads, image filters, small matrices and image patches."""
