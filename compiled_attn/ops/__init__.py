"""The torch.library ops: schemas, checks, fakes and autograd."""
