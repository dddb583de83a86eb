package guard

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// Target is the record that a call belongs to.
type Target struct {
	policy.Key // its Parts are nil when the request's digest is the key
	Scope      string
	Identity   record.Identity
	// Name is empty for a call that runs without a record.
	Name        string
	Fingerprint record.Fingerprint
	Retention   time.Duration
}

// Identify finds a request's record. Everything that names a record calls it.
// Its error is a refusal, or wraps policy.ErrKeyField for a broken rule.
func (g *Guard) Identify(ctx context.Context, req Request) (t Target, err error) {
	err = g.identify(ctx, &req, &t)
	return t, err
}

func (g *Guard) identify(ctx context.Context, req *Request, t *Target) (err error) {
	p := req.Policy
	if t.Parts = req.Key; t.Parts == nil {
		t.Key, err = p.FindKey(ctx, req.Message)
	}
	switch err = cmp.Or(err, wire.CheckKey(t.Parts...)); {
	case errors.Is(err, policy.ErrKeyField):
		return err
	case err != nil:
		return wire.InvalidKey(err)
	case req.Job && t.Parts[0] == "":
		return wire.Refusal(wire.KeyMissing, "the message has no key")
	case t.Parts == nil && p.MissingKey == pb.MissingKey_MISSING_KEY_RUN_UNGUARDED:
		return nil
	}
	if t.Scope = req.Scope; t.Scope == "" && !req.Job {
		t.Scope, err = g.Scope(ctx)
	}
	if err != nil || t.Scope == "" {
		return wire.Refusal(wire.CallerUnknown, wire.Explain("the caller is unknown", err))
	}
	if t.Parts == nil && p.MissingKey == pb.MissingKey_MISSING_KEY_REFUSE {
		return p.MissingKeyError()
	}

	var digest [sha256.Size]byte
	if req.Message == nil {
		digest = sha256.Sum256(req.Body)
	} else if digest, err = p.Plan.Sum(req.Message); err != nil {
		return invalidRequest(err)
	}
	scope := t.Scope
	if p.Shared {
		scope = "" // which no caller has
	}
	if t.Parts != nil {
		t.Identity, t.Retention = record.Identify(record.KindKey, scope, p.Namespace, t.Parts...), p.Retention
	} else {
		t.Identity, t.Retention = record.Identify(record.KindDigest, scope, p.Namespace, string(digest[:])), p.DigestWindow
	}
	t.Name, t.Fingerprint = t.Identity.Name(), t.Identity.Fingerprint(digest)
	return nil
}

func invalidRequest(err error) error {
	if errors.Is(err, fingerprint.ErrTooDeep) {
		err = wire.Cause(err.Error())
	} else if _, explained := errors.AsType[wire.Cause](err); !explained {
		err = wire.Cause("it is not valid protobuf")
	}
	return wire.Refusal(wire.RequestInvalid, wire.Explain("the request cannot be guarded", err))
}
