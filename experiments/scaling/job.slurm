#!/bin/bash
# Ranks by threads over four nodes. Submit it from the repository's root, on a shared file system.
# Its arguments go to scale.py.
#SBATCH --nodes=4
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=16
#SBATCH --time=2:00:00

python3 experiments/scaling/scale.py --ranks 1 2 4 8 --threads 4 8 16 --cores 128 \
  --launcher 'srun --mpi=pmix --ntasks={ranks} --cpus-per-task={threads} --distribution=cyclic' "$@"
