package main

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/ext/sqlguard"
)

var (
	errNoAccount = status.Error(codes.NotFound, "there is no such account")
	errNoFunds   = status.Error(codes.FailedPrecondition, "the balance is too low")
)

// Debit reads, decides and then writes. The lock makes debits take turns. The
// fence stops a holder that has lost the lock without knowing, and the version
// catches writers that take no lock, as Transfer does.
func (s *service) Debit(ctx context.Context, request *paymentsv1.DebitRequest) (*paymentsv1.Account, error) {
	id, cents := request.GetAccountId(), request.GetCents()
	if err := validate(cents, id); err != nil {
		return nil, err
	}
	fence, held := idempotency.Fence(ctx, "account", id)
	if !held {
		return nil, status.Error(codes.Internal, "the account is not locked")
	}

	// Raising the fence while reading shuts out every earlier holder from here on.
	var balance, version int64
	err := s.db.QueryRow(ctx, `UPDATE accounts SET fence = greatest(fence, $2) WHERE id = $1 RETURNING balance, version`,
		id, fence).Scan(&balance, &version)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return nil, errNoAccount
	case err != nil:
		return nil, idempotency.Release(forCaller(err)) // no money has moved
	case balance < cents:
		return nil, errNoFunds
	}

	err = sqlguard.Version(s.db.Exec(ctx,
		`UPDATE accounts SET balance = $2, version = version + 1 WHERE id = $1 AND version = $3 AND fence = $4`,
		id, balance-cents, version, fence))
	if err != nil {
		return nil, forCaller(err)
	}
	return &paymentsv1.Account{Id: id, Balance: balance - cents}, nil
}

// Transfer commits the money and its record together.
func (s *service) Transfer(ctx context.Context, request *paymentsv1.TransferRequest) (*paymentsv1.Receipt, error) {
	from, to, cents := request.GetFromAccountId(), request.GetToAccountId(), request.GetCents()
	if err := validate(cents, from, to); err != nil {
		return nil, err
	}
	if from == to {
		return nil, status.Error(codes.InvalidArgument, "the two accounts are the same")
	}
	receipt, err := s.records.Transact(ctx, s.db, func(tx pgx.Tx) (*paymentsv1.Receipt, error) {
		// Opposite transfers would deadlock if each took its own account first.
		changes := map[string]int64{from: -cents, to: cents}
		for _, id := range []string{min(from, to), max(from, to)} {
			if err := adjust(ctx, tx, id, changes[id]); err != nil {
				return nil, err
			}
		}
		receipt := new(paymentsv1.Receipt)
		err := tx.QueryRow(ctx, `INSERT INTO transfers (from_account, to_account, cents) VALUES ($1, $2, $3) RETURNING id`,
			from, to, cents).Scan(&receipt.TransferId)
		return receipt, err
	})
	if err != nil {
		return nil, forCaller(err)
	}
	return receipt, nil
}

func adjust(ctx context.Context, tx pgx.Tx, id string, cents int64) error {
	var balance int64
	err := tx.QueryRow(ctx, `UPDATE accounts SET balance = balance + $2, version = version + 1 WHERE id = $1 RETURNING balance`,
		id, cents).Scan(&balance)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return errNoAccount
	case err == nil && balance < 0:
		return errNoFunds
	}
	return err
}
