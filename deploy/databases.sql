-- Three databases, because MLflow's and Optuna's migration tables clash.
-- Clients get the optuna password, so that role must not reach the other two.
\getenv mlflow_password POSTGRES_MLFLOW_PASSWORD
\getenv optuna_password POSTGRES_OPTUNA_PASSWORD

CREATE ROLE mlflow LOGIN PASSWORD :'mlflow_password';
CREATE ROLE optuna LOGIN PASSWORD :'optuna_password';
CREATE DATABASE mlflow OWNER mlflow;
CREATE DATABASE accounts OWNER mlflow;
CREATE DATABASE optuna OWNER optuna;
REVOKE CONNECT ON DATABASE mlflow, accounts, optuna FROM PUBLIC;
