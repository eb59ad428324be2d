# The image of Docker and Kubernetes jobs. From the repository's root:
#   docker build --file deployments/Dockerfile --tag tuneyard:0.2.0 .
# PyTorch's wheels bring the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim

# Triton compiles its launchers with gcc. tini passes signals on, and reaps the ranks of a killed launcher.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# Some clusters, such as GKE, mount the driver under /usr/local/nvidia.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore

# The dependencies are gigabytes, so they get a layer that a change to the source leaves alone.
COPY pyproject.toml /opt/tuneyard/
RUN python -c "import tomllib; project = tomllib.load(open('/opt/tuneyard/pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; print(*project['dependencies'], *extras['s3'], *extras['svg'], sep='\n')" \
        > /tmp/requirements.txt \
    && pip install --requirement /tmp/requirements.txt

COPY . /opt/tuneyard
RUN pip install --no-deps /opt/tuneyard

WORKDIR /workspace
ENTRYPOINT ["tini", "--"]
CMD ["tuneyard", "--help"]
