# The one image of every contender: the sandboxes' own, with SWE-ReX's server in it.
FROM localhost/exec-service-python
ARG PIP_CERT
ARG PIP_INDEX_URL
USER 0
RUN python3 -m pip install --no-cache-dir swe-rex==1.4.0
# llm-sandbox needs one that waits on its terminal.
CMD ["bash"]
