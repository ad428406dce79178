#!/bin/sh
# The PostgreSQL container's entry point. A major version cannot read an earlier one's files, so it has its own volume.
# usage: postgres.sh upgrade    copies the databases from the previous version's server, which stays unchanged
#        postgres.sh COMMAND    runs the image's entry point, unless the previous databases have not been copied yet
# The variables let the same steps run without containers.
set -eu
: "${PREVIOUS_DATA=/previous}"
: "${PREVIOUS_SERVER=postgres-previous:5432}"
: "${IMAGE_ENTRYPOINT=docker-entrypoint.sh}"
marker=$PGDATA/digitlab-upgraded

is_upgrade_pending() {
    [ -e "$PREVIOUS_DATA/PG_VERSION" ] && [ ! -e "$marker" ]
}

if [ "$1" != upgrade ]; then
    if is_upgrade_pending; then
        echo "The databases are in PostgreSQL $(cat "$PREVIOUS_DATA/PG_VERSION")'s volume; run 'make upgrade-postgres'" >&2
        exit 1
    fi
    exec $IMAGE_ENTRYPOINT "$@"
fi

# A second copy would overwrite everything that was logged since the first.
is_upgrade_pending || { echo "There is nothing to upgrade" >&2; exit 1; }

dump_file=$(mktemp)
$IMAGE_ENTRYPOINT postgres &
server_pid=$!
trap 'rm -f "$dump_file"; kill "$server_pid" && wait "$server_pid"' EXIT
# Over TCP, which the image opens only after it has created the roles and the empty databases.
until pg_isready --quiet --host 127.0.0.1; do
    kill -0 "$server_pid"
    sleep 1
done

export PGPASSWORD="$POSTGRES_PASSWORD"
for database in mlflow accounts optuna; do
    pg_dump --format custom --file "$dump_file" "postgresql://postgres@$PREVIOUS_SERVER/$database"
    pg_restore --host 127.0.0.1 --username postgres --dbname "$database" --clean --if-exists --single-transaction \
        "$dump_file"
done
touch "$marker"
echo "The databases are upgraded; run 'make up'"
