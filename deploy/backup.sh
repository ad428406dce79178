#!/bin/sh
# usage: deploy/backup.sh save|restore DIRECTORY
# The variables let the same steps run without containers.
set -eu
: "${IN_POSTGRES=docker compose exec -T postgres}"
: "${IN_MLFLOW=docker compose run --rm --no-deps -T mlflow}"
: "${ARTIFACTS=/artifacts}"
action=${1:-}
directory=${2:-}
umask 077

case "$action:$directory" in
save:?*)
    mkdir -p "$(dirname "$directory")"
    mkdir "$directory"
    # Databases first: then every run that they record as finished has all its files in the archive.
    for database in mlflow accounts optuna; do
        $IN_POSTGRES pg_dump --username postgres --format custom "$database" > "$directory/$database.dump"
    done
    $IN_MLFLOW tar -C "$ARTIFACTS" -cf - . > "$directory/artifacts.part"
    mv "$directory/artifacts.part" "$directory/artifacts.tar"
    ;;
restore:?*)
    [ -f "$directory/artifacts.tar" ] || { echo "$directory is not a complete backup: artifacts.tar is missing" >&2; exit 1; }
    for database in mlflow accounts optuna; do
        $IN_POSTGRES pg_restore --username postgres --dbname "$database" --clean --if-exists --single-transaction \
            < "$directory/$database.dump"
    done
    $IN_MLFLOW tar -C "$ARTIFACTS" -xf - < "$directory/artifacts.tar"
    ;;
*)
    echo "usage: $0 save|restore DIRECTORY" >&2
    exit 2
    ;;
esac
