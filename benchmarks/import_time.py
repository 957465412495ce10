"""Compare `import fitlib` with `import torch`, each time within one new process."""

import argparse
import statistics
import subprocess
import sys

PROGRAM = """
from time import process_time
start = process_time()
import torch
middle = process_time()
import fitlib
print(middle - start, process_time() - start)
"""


def measure():
    output = subprocess.run([sys.executable, "-c", PROGRAM], check=True, stdout=subprocess.PIPE)
    return tuple(map(float, output.stdout.split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    measure()  # this one compiles the source
    times = [measure() for _ in range(parser.parse_args().rounds)]
    ratios = sorted(both / alone for alone, both in times)
    print(f"import torch:  {statistics.median(alone for alone, _ in times):.2f} s of CPU time")
    print(f"import fitlib: {statistics.median(ratios):.3f} times that", end=" ")
    print(f"(from {ratios[0]:.3f} to {ratios[-1]:.3f})")
    sys.exit(statistics.median(ratios) > 1.1)


if __name__ == "__main__":
    main()
