# @package _global_
algo: {precision: 0.5}
