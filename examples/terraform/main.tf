# A ZooKeeper node on AWS that nobody logs in to. In this folder, with your terraform.tfvars:
#
#   controller cloud-init --label role=zookeeper --uses 1 > user-data.sh
#   terraform init && terraform plan -out machine.tfplan
#   terraform apply machine.tfplan & controller deploy . --timeout 20m
#
# The deployment waits for the machine to enrol, and for cloud-init to finish on it.

variable "ami" {
  description = "An image with cloud-init, such as Amazon Linux 2023"
  type        = string
}

variable "subnet_id" {
  description = "A subnet from which the controller can be reached"
  type        = string
}

variable "client_security_groups" {
  description = "Who may use ZooKeeper"
  type        = list(string)
}

variable "zookeeper_connect_string" {
  description = "An ensemble that exists already. With one, no machine is made, and there is nothing to deploy"
  type        = string
  default     = ""
}

locals {
  nodes = var.zookeeper_connect_string == "" ? 1 : 0
}

data "aws_subnet" "chosen" {
  id = var.subnet_id
}

# The agent dials out, so there is no rule for SSH.
resource "aws_security_group" "zookeeper" {
  count       = local.nodes
  name_prefix = "zookeeper-"
  vpc_id      = data.aws_subnet.chosen.vpc_id

  ingress {
    protocol        = "tcp"
    from_port       = 2181
    to_port         = 2181
    security_groups = var.client_security_groups
  }

  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }
}

resource "aws_instance" "zookeeper" {
  count                  = local.nodes
  ami                    = var.ami
  instance_type          = "t3.small"
  subnet_id              = var.subnet_id
  vpc_security_group_ids = aws_security_group.zookeeper[*].id
  user_data              = sensitive(file("${path.module}/user-data.sh"))

  root_block_device {
    encrypted = true
  }

  lifecycle {
    # A new token is no reason to restart a machine that has enrolled.
    ignore_changes = [user_data]
  }
}

output "zookeeper_connect_string" {
  value = local.nodes == 0 ? var.zookeeper_connect_string : "${aws_instance.zookeeper[0].private_ip}:2181"
}
