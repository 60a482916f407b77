.PHONY: test-site-airflow

# An Airflow as a site installs it: with the Kubernetes provider of Airflow 3.3's constraints, Celery and FAB.
.tools/site-airflow/.installed: pyproject.toml | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --editable '.[airflow]' \
		'apache-airflow==3.3.2' 'apache-airflow-providers-cncf-kubernetes==10.22.0' \
		'apache-airflow-providers-celery==3.26.0' 'apache-airflow-providers-fab==3.12.0' 'celery[redis]<5.7'
	touch $@

.tools/redis/bin/redis-server:
	$(call conda-forge,redis,redis-server)

test-site-airflow: install .tools/site-airflow/.installed .tools/redis/bin/redis-server
	command -v initdb || ls /usr/lib/postgresql/*/bin/initdb || \
		{ apt-get update -qq && apt-get install -y -qq postgresql; }
	$(BIN)/pytest -m site_airflow --timeout 900 tests/site_airflow
