// Package sqlguard turns what PostgreSQL says about a unique index, a version
// check or a status transition into the error that a handler should return.
// It works with pgx, directly or as the driver of database/sql.
package sqlguard

import (
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

const uniqueViolation = "23505"

// UniqueIndex returns [idempotency.ErrAlreadyDone] if err is a violation of the
// unique index or constraint with exactly this name, and otherwise err.
//
// The index shows that a row exists, not that this request wrote it. If another
// request could carry the same indexed values, compare the row with the request
// before returning ErrAlreadyDone: a caller who is told "done" never sends again.
func UniqueIndex(err error, index string) error {
	violation, ok := errors.AsType[*pgconn.PgError](err)
	if ok && violation.Code == uniqueViolation && index != "" && violation.ConstraintName == index {
		return idempotency.ErrAlreadyDone
	}
	return err
}

// Version takes what Exec returned for an UPDATE or DELETE whose WHERE checks a
// version or a fencing number. It returns Aborted if no row matched, which
// releases the key, and otherwise err. result is a [sql.Result] or a
// [pgconn.CommandTag].
//
//	err := sqlguard.Version(db.Exec(ctx, `UPDATE ... WHERE id = $1 AND version = $2`, id, version))
func Version(result any, err error) error {
	if matched, err := matchedRow(result, err); err != nil || matched {
		return err
	}
	return status.Error(codes.Aborted, "the resource changed while this call ran; retry")
}

// Transition takes what Exec returned for an UPDATE that moves one row to the
// status target, and whose WHERE checks the status that it comes from. If no
// row matched, it calls current to read the row's status, and returns:
//
//   - [idempotency.ErrAlreadyDone] if that is target;
//   - FailedPrecondition if it is another;
//   - NotFound if current returns the driver's ErrNoRows.
//
// Otherwise it returns err. result is a [sql.Result] or a [pgconn.CommandTag].
func Transition[Status comparable](result any, err error, target Status, current func() (Status, error)) error {
	if matched, err := matchedRow(result, err); err != nil || matched {
		return err
	}
	if current == nil {
		return errors.New("sqlguard: the function that reads the status is nil")
	}
	switch found, err := current(); {
	case errors.Is(err, sql.ErrNoRows): // pgx's wraps this one
		return status.Error(codes.NotFound, "the resource does not exist")
	case err != nil:
		return err
	case found == target:
		return idempotency.ErrAlreadyDone
	default:
		return status.Errorf(codes.FailedPrecondition, "the status is %.64q, which cannot become %.64q", fmt.Sprint(found), fmt.Sprint(target))
	}
}

// matchedRow takes an any because the two drivers' RowsAffected differ in signature.
func matchedRow(result any, err error) (bool, error) {
	if err != nil {
		return false, err
	}
	switch result := result.(type) {
	case pgconn.CommandTag:
		return result.RowsAffected() > 0, nil
	case sql.Result:
		rows, err := result.RowsAffected()
		return rows > 0, err
	}
	return false, fmt.Errorf("sqlguard: the result is a %T, not a sql.Result or a pgconn.CommandTag", result)
}
