"""What runs beside a controller: filters, the certificate that they carry, and their export."""
