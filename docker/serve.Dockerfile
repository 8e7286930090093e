# From the repository's root: docker build -f docker/serve.Dockerfile -t siglip-serve .
FROM python:3.14-slim-trixie AS build
ENV PATH=/opt/venv/bin:$PATH
RUN python -m venv /opt/venv
COPY runtime.lock /src/
RUN pip install --no-deps --only-binary :all: --requirement /src/runtime.lock && pip check
COPY pyproject.toml README.md LICENSE /src/
COPY siglip_eval /src/siglip_eval
# The toolkit's own dependencies include torch, which serving never imports.
RUN pip install --no-deps /src && pip uninstall --yes pip

FROM python:3.14-slim-trixie
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --create-home siglip
ENV PATH=/opt/venv/bin:$PATH SIGLIP_LISTEN_PORT=8000 HF_HUB_DISABLE_TELEMETRY=1
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=5m CMD ["python", "-m", "siglip_eval.serve.probe"]
ENTRYPOINT ["siglip-pack", "serve", "--host", "0.0.0.0"]
CMD ["/model"]
