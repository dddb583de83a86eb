package bench

import (
	"encoding/binary"
	"math/rand/v2"
	"uuid"
)

const (
	uuidLength   = 36
	keysPerBatch = 128
)

// keySource cuts keys from one string for each batch, so that a key costs next
// to no allocation. A list made in advance would grow the heap, which makes the
// contenders' garbage look cheaper than it is.
type keySource struct {
	rng     *rand.Rand
	scratch []byte
	batch   string
}

func newKeySource() *keySource {
	return &keySource{rng: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))}
}

func (k *keySource) next() string {
	if k.batch == "" {
		k.scratch = k.scratch[:0]
		for range keysPerBatch {
			k.scratch = appendUUID(k.scratch, k.rng)
		}
		k.batch = string(k.scratch)
	}
	key := k.batch[:uuidLength]
	k.batch = k.batch[uuidLength:]
	return key
}

func appendUUID(dst []byte, rng *rand.Rand) []byte {
	var id uuid.UUID
	binary.LittleEndian.PutUint64(id[:8], rng.Uint64())
	binary.LittleEndian.PutUint64(id[8:], rng.Uint64())
	dst, _ = id.AppendText(dst) // never fails
	return dst
}
