name: pachinko
alpha: 0.1
