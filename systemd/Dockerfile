# The build context is a folder that holds wheels/: stepwatch's wheel and those that it needs.
#   python3 -m pip wheel -w wheels PATH_TO_CHECKOUT
#   docker build -f Dockerfile -t stepwatch .
FROM python:3.11-slim

RUN --mount=type=bind,source=wheels,target=/wheels \
    pip install --no-cache-dir --no-index --find-links /wheels stepwatch

# Runtimes give added capabilities to root alone, so it stays root. Drop all the others:
#   docker run --cap-drop ALL --cap-add DAC_READ_SEARCH --security-opt no-new-privileges --read-only ...
ENV TMPDIR=/var/lib/stepwatch
VOLUME /var/lib/stepwatch
EXPOSE 19817
ENTRYPOINT ["nice", "-n", "10", "stepwatch"]
CMD ["run", "/data/prof", "--state", "/var/lib/stepwatch", "--listen", "0.0.0.0:19817"]
