"""The diagnostics of FL-NTK (Huang, Li, Song and Yang, ICML 2021). docs/ntk.md defines them."""
