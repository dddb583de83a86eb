package core

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// transaction is what came of a handler's attempts to commit its own record.
type transaction struct {
	mu        sync.Mutex
	committed bool
	err       error
}

func (t *transaction) result() (committed bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.committed, t.err
}

// Stage writes the call's success through its handler's own transaction.
func (c *Call) Stage(ctx context.Context, tx store.Store, response any) error {
	if !c.Policy.Transactional || c.claim == nil {
		return errors.New("idempotency: the method needs the rule transactional: true")
	}
	value := c.sealResponse(c.Encode(response))
	if value == nil {
		// Markers are all alike, so a former owner would take another's for its own.
		plain, _ := proto.Marshal(withheld)
		value = record.Seal(&c.identity, record.Succeeded, c.request.Fingerprint, plain)
	}
	return c.claim.Stage(ctx, tx, value)
}

// Committed notes how an attempt to stage and commit ended. The last attempt
// counts, but a success is final.
func (c *Call) Committed(err error) {
	t := &c.transaction
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.committed {
		t.committed, t.err = err == nil && c.claim != nil, err
	}
}
